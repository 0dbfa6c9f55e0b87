#pragma once

#include "cuda/chooser.h"
#include "ops/sparse/call.h"
#include "ops/sparse/map_call.h"
#include "ops/sparse/voxel_call.h"

namespace gatherops::sparse {

extern const cuda::Chooser<MapCall, FoundPairs> kCudaMap;
extern const cuda::Chooser<OntoCall, FoundPairs> kCudaMapOnto;
extern const cuda::Chooser<FromPairsCall, std::optional<MapData>> kCudaFromPairs;
extern const cuda::Chooser<TileCall, Tensor> kCudaTiles;
extern const cuda::Chooser<ConvCall> kCudaConv;
extern const cuda::Chooser<WeightGradientCall> kCudaWeightGradient;
extern const cuda::Chooser<ConvCall> kCudaDepthwise;
extern const cuda::Chooser<WeightGradientCall> kCudaDepthwiseGradient;
extern const cuda::Chooser<BiasGradientCall> kCudaBiasGradient;
extern const cuda::Chooser<PoolCall> kCudaPool;
extern const cuda::Chooser<PoolGradientCall> kCudaPoolGradient;
extern const cuda::Chooser<VoxelCall, Voxels> kCudaVoxelize;

/// map_hash numbers a sample's cells in this many bits. Once it has seen the batch indices, it
/// leaves those that do not fit in the rest to map_cuda.
constexpr int kMaxHashedCellBits = 44;
FoundPairs map_cuda(cuda::Queue& queue, const MapCall& call, const Config& config);

/// For a convolution whose map holds no tiles. `to` has room for Tiles::size.
void write_tiles(cuda::Queue& queue, const TileCall& call, Row* to);

}  // namespace gatherops::sparse
