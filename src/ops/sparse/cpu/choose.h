#pragma once

#include "ops/sparse/map_call.h"
#include "ops/sparse/problem.h"
#include "ops/sparse/voxel_call.h"
#include "simd/chooser.h"

namespace gatherops::sparse {

extern const simd::Chooser<MapProblem, FoundPairs> kCpuMap;
extern const simd::Chooser<OntoProblem, FoundPairs> kCpuMapOnto;
extern const simd::Chooser<FromPairsCall, std::optional<MapData>> kCpuFromPairs;
extern const simd::Chooser<ConvProblem> kCpuConv;
extern const simd::Chooser<WeightGradientProblem> kCpuWeightGradient;
extern const simd::Chooser<ConvProblem> kCpuDepthwise;
extern const simd::Chooser<WeightGradientProblem> kCpuDepthwiseGradient;
extern const simd::Chooser<BiasGradientProblem> kCpuBiasGradient;
extern const simd::Chooser<PoolProblem> kCpuPool;
extern const simd::Chooser<PoolGradientProblem> kCpuPoolGradient;
extern const simd::Chooser<VoxelProblem, Voxels> kCpuVoxelize;

}  // namespace gatherops::sparse
