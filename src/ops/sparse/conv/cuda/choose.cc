#include "ops/sparse/conv/cuda/choose.h"

#include <algorithm>

#include "ops/sparse/conv/cuda/tiled_plan.h"

namespace gatherops::sparse {
namespace {

using cuda::Capabilities;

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

}  // namespace gatherops::sparse
