#pragma once

#include "cuda/chooser.h"
#include "ops/sparse/call.h"
#include "ops/sparse/map_call.h"
#include "ops/sparse/voxel_call.h"

namespace gatherops::sparse {

extern const cuda::Chooser<MapCall, FoundPairs> kCudaMap;
extern const cuda::Chooser<FromPairsCall, std::optional<MapData>> kCudaFromPairs;
extern const cuda::Chooser<ConvCall> kCudaConv;
extern const cuda::Chooser<WeightGradientCall> kCudaWeightGradient;
extern const cuda::Chooser<BiasGradientCall> kCudaBiasGradient;
extern const cuda::Chooser<PoolCall> kCudaPool;
extern const cuda::Chooser<PoolGradientCall> kCudaPoolGradient;
extern const cuda::Chooser<VoxelCall, Voxels> kCudaVoxelize;

}  // namespace gatherops::sparse
