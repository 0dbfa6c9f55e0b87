#pragma once

#include "cuda/chooser.h"
#include "ops/rope/call.h"

namespace gatherops::rotary {

extern const cuda::Chooser<Call> kCudaRope;
extern const cuda::Chooser<TableCall> kCudaTable;

}  // namespace gatherops::rotary
