#pragma once

#include "cuda/chooser.h"
#include "ops/deform_attn/call.h"

namespace gatherops::deform {

extern const cuda::Chooser<ForwardCall> kCudaForward;
extern const cuda::Chooser<BackwardCall> kCudaBackward;

}  // namespace gatherops::deform
