#pragma once

#include "cuda/chooser.h"
#include "ops/deform_attn/call.h"

namespace gatherops::deform {

extern const cuda::Chooser<ForwardCall> kCudaForward;
extern const cuda::Chooser<BackwardCall> kCudaBackward;

/// deform_backward_rows leaves the value's gradient to this kernel.
void deform_backward_atomic(cuda::Queue& queue, const BackwardCall& call, const Config& config);
Config general_backward_config(const BackwardCall& call);
/// From each point's share, `[B, Q, M, K, 2 or 4]`.
void sum_reference_gradients(cuda::Queue& queue, const BackwardCall& call, float* shares);

}  // namespace gatherops::deform
