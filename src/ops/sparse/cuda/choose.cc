#include "ops/sparse/cuda/choose.h"

#include <algorithm>
#include <span>

#include "core/views.h"
#include "ops/sparse/cuda/tiled_plan.h"

namespace gatherops::sparse {
namespace {

using cuda::Capabilities;

bool can_be_hashed(const MapCall& call, const Capabilities& /*card*/) {
  const MapProblem& problem = call.problem;
  double cells = 1;
  for (const Axis& axis : std::span(problem.axes).subspan(1, problem.columns - 1)) {
    const Index padded = axis.in_size + 2 * axis.padding;
    if (!axis.bounded || std::max({padded, axis.stride, axis.dilation, axis.reach()}) >= Index{1}
                                                                                             << 30)
      return false;
    cells *= static_cast<double>(padded);
  }
  return !problem.transposed && problem.rows() > 0 && element_count(problem.kernel_size) <= 1024 &&
         problem.rows() * std::max<Index>(problem.most_pairs_each(), 3) < Index{1} << 29 &&
         cells <= static_cast<double>(Index{1} << kMaxHashedCellBits);
}

/// Listed pairs may crowd many rows, which the tiled kernels sum slowly.
bool is_of_coordinates(const ConvCall& call, const Capabilities& /*card*/) {
  return !call.pairs.listed;
}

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
    {GATHEROPS_CUDA_KERNEL(kCudaMap, map_hash), .supports = can_be_hashed},
    {GATHEROPS_CUDA_KERNEL(kCudaMap, map_cuda)},
};

constinit const cuda::Chooser<OntoCall, FoundPairs> kCudaMapOnto{
    {GATHEROPS_CUDA_KERNEL(kCudaMapOnto, map_onto_cuda)},
};

constinit const cuda::Chooser<FromPairsCall, std::optional<MapData>> kCudaFromPairs{
    {GATHEROPS_CUDA_KERNEL(kCudaFromPairs, from_pairs_cuda)},
};

constinit const cuda::Chooser<TileCall, Tensor> kCudaTiles{
    {GATHEROPS_CUDA_KERNEL(kCudaTiles, tiles_cuda)},
};

constinit const cuda::Chooser<ConvCall> kCudaConv{
    {GATHEROPS_CUDA_KERNEL(kCudaConv, conv_narrow), .supports = tiled::supports_narrow_conv,
     .by_default = kOffByDefault, .configure = tiled::narrow_config},
    {GATHEROPS_CUDA_KERNEL(kCudaConv, conv_tiled), .supports = tiled::supports_conv,
     .by_default = is_of_coordinates, .configure = tiled::conv_config},
    {GATHEROPS_CUDA_KERNEL(kCudaConv, conv_implicit_gemm), .configure = conv_config},
};

constinit const cuda::Chooser<WeightGradientCall> kCudaWeightGradient{
    {GATHEROPS_CUDA_KERNEL(kCudaWeightGradient, weight_gradient_dealt),
     .supports = tiled::supports_gradient, .configure = tiled::gradient_config},
    {GATHEROPS_CUDA_KERNEL(kCudaWeightGradient, weight_gradient_cuda),
     .configure = weight_gradient_config},
};

constinit const cuda::Chooser<ConvCall> kCudaDepthwise{
    {GATHEROPS_CUDA_KERNEL(kCudaDepthwise, depthwise_cuda)},
};

constinit const cuda::Chooser<WeightGradientCall> kCudaDepthwiseGradient{
    {GATHEROPS_CUDA_KERNEL(kCudaDepthwiseGradient, depthwise_gradient_cuda)},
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
