#pragma once

#include "cuda/chooser.h"
#include "ops/boxes/call.h"

namespace gatherops::boxes {

extern const cuda::Chooser<OverlapCall> kCudaOverlap;
extern const cuda::Chooser<NmsCall, Tensor> kCudaNms;
extern const cuda::Chooser<ContainsCall> kCudaContains;

}  // namespace gatherops::boxes
