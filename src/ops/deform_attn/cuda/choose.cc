#include "ops/deform_attn/cuda/choose.h"

#include <algorithm>
#include <bit>

#include "ops/deform_attn/cuda/dense_plan.h"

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
  return general_backward_config(call);
}

bool is_dense(const ForwardCall& call, const Capabilities& /*card*/) { return dense::covers(call); }

bool has_few_points(const BackwardCall& call, const Capabilities& /*card*/) {
  return call.gradients.value && dense::covers(call) && dense::fits_strips(dense::problem_of(call));
}

bool can_be_tiled(const BackwardCall& call, const Capabilities& /*card*/) {
  return call.gradients.value && dense::covers(call) && dense::fits_tiles(dense::problem_of(call));
}

bool must_repeat(const BackwardCall& call, const Capabilities& /*card*/) {
  return call.deterministic;
}

bool gathers_densely(const BackwardCall& call, const Capabilities& /*card*/) {
  return (!call.deterministic || !call.gradients.value) && dense::covers(call);
}

Config rows_forward_config(const ForwardCall& call, const Capabilities& card) {
  return dense::rows_config(dense::problem_of(call), card, false);
}

Config rows_backward_config(const BackwardCall& call, const Capabilities& card) {
  return dense::rows_config(dense::problem_of(call), card, true);
}

Config strips_config(const BackwardCall& call, const Capabilities& /*card*/) {
  return dense::small_rows_config(dense::problem_of(call));
}

bool allows_float_atomics(const BackwardCall& call, const Capabilities& /*card*/) {
  return !call.deterministic;
}

}  // namespace

Config general_backward_config(const BackwardCall& call) {
  return {{"lanes", lanes_per_head(call)}, {"aligned", all_aligned(call.value, call.grad_output)}};
}

constinit const cuda::Chooser<ForwardCall> kCudaForward{
    {GATHEROPS_CUDA_KERNEL(kCudaForward, deform_rows), .supports = is_dense,
     .configure = rows_forward_config},
    {GATHEROPS_CUDA_KERNEL(kCudaForward, deform_cuda), .configure = forward_config},
};

constinit const cuda::Chooser<BackwardCall> kCudaBackward{
    {GATHEROPS_CUDA_KERNEL(kCudaBackward, deform_backward_strips), .supports = has_few_points,
     .configure = strips_config},
    // Against float atomics, only a card can show whether its barriers cost more than they save.
    {GATHEROPS_CUDA_KERNEL(kCudaBackward, deform_backward_tiles), .supports = can_be_tiled,
     .by_default = must_repeat, .configure = rows_backward_config},
    {GATHEROPS_CUDA_KERNEL(kCudaBackward, deform_backward_rows), .supports = gathers_densely,
     .configure = rows_backward_config},
    {GATHEROPS_CUDA_KERNEL(kCudaBackward, deform_backward_atomic), .supports = allows_float_atomics,
     .configure = backward_config},
    {GATHEROPS_CUDA_KERNEL(kCudaBackward, deform_backward_fixed_point),
     .configure = backward_config},
};

}  // namespace gatherops::deform
