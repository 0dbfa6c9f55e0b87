#include "ops/deform_attn/cuda/choose.h"

#include <algorithm>
#include <bit>

namespace gatherops::deform {
namespace {

using cuda::all_aligned;
using cuda::Capabilities;

/// A power of two that gives each 16 bytes of a head a lane, up to a whole warp.
Index lanes_per_head(const Call& call) {
  const Index packs = ceil_div(call.value.shape()[3] * size_of(call.value.dtype()), 16);
  return std::bit_ceil(static_cast<unsigned>(std::clamp<Index>(packs, 1, 32)));
}

Config forward_config(const ForwardCall& call, const Capabilities& /*card*/) {
  return {{"lanes", lanes_per_head(call)}, {"aligned", all_aligned(call.value, call.output)}};
}

Config backward_config(const BackwardCall& call, const Capabilities& /*card*/) {
  return {{"lanes", lanes_per_head(call)}, {"aligned", all_aligned(call.value, call.grad_output)}};
}

bool allows_float_atomics(const BackwardCall& call, const Capabilities& /*card*/) {
  return !call.deterministic;
}

}  // namespace

constinit const cuda::Chooser<ForwardCall> kCudaForward{
    {GATHEROPS_CUDA_KERNEL(kCudaForward, deform_cuda), .configure = forward_config},
};

constinit const cuda::Chooser<BackwardCall> kCudaBackward{
    {GATHEROPS_CUDA_KERNEL(kCudaBackward, deform_backward_atomic), .supports = allows_float_atomics,
     .configure = backward_config},
    {GATHEROPS_CUDA_KERNEL(kCudaBackward, deform_backward_fixed_point),
     .configure = backward_config},
};

}  // namespace gatherops::deform
