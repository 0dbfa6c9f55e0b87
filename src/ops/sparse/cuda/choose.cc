#include "ops/sparse/cuda/choose.h"

#include <algorithm>

namespace gatherops::sparse {
namespace {

using cuda::Capabilities;

Config conv_config(const ConvCall& call, const Capabilities& /*card*/) {
  // In float64, wider sums would not fit the registers.
  const bool narrow = call.targets.shape()[1] <= 32 || size_of(call.targets.dtype()) == 8;
  return {{"tile_columns", narrow ? 32 : 64}};
}

Config weight_gradient_config(const WeightGradientCall& call, const Capabilities& /*card*/) {
  const Index narrower = std::min(call.features.shape()[1], call.grad_output.shape()[1]);
  // For wide rows, larger chunks keep all the sums together about the size of the features.
  return {{"chunk_rows", std::max<Index>(2048, call.pairs.taps * narrower)}};
}

}  // namespace

constinit const cuda::Chooser<MapCall, FoundPairs> kCudaMap{
    {GATHEROPS_CUDA_KERNEL(kCudaMap, map_cuda)},
};

constinit const cuda::Chooser<FromPairsCall, std::optional<MapData>> kCudaFromPairs{
    {GATHEROPS_CUDA_KERNEL(kCudaFromPairs, from_pairs_cuda)},
};

constinit const cuda::Chooser<ConvCall> kCudaConv{
    {GATHEROPS_CUDA_KERNEL(kCudaConv, conv_implicit_gemm), .configure = conv_config},
};

constinit const cuda::Chooser<WeightGradientCall> kCudaWeightGradient{
    {GATHEROPS_CUDA_KERNEL(kCudaWeightGradient, weight_gradient_cuda),
     .configure = weight_gradient_config},
};

constinit const cuda::Chooser<BiasGradientCall> kCudaBiasGradient{
    {GATHEROPS_CUDA_KERNEL(kCudaBiasGradient, bias_gradient_cuda)},
};

constinit const cuda::Chooser<PoolCall> kCudaPool{
    {GATHEROPS_CUDA_KERNEL(kCudaPool, pool_cuda)},
};

constinit const cuda::Chooser<PoolGradientCall> kCudaPoolGradient{
    {GATHEROPS_CUDA_KERNEL(kCudaPoolGradient, pool_gradient_cuda)},
};

constinit const cuda::Chooser<VoxelCall, Voxels> kCudaVoxelize{
    {GATHEROPS_CUDA_KERNEL(kCudaVoxelize, voxelize_cuda)},
};

}  // namespace gatherops::sparse
