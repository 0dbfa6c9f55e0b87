#pragma once

#include "ops/boxes/call.h"
#include "simd/chooser.h"

namespace gatherops::boxes {

extern const simd::Chooser<OverlapCall> kCpuOverlap;
extern const simd::Chooser<NmsCall, Tensor> kCpuNms;
extern const simd::Chooser<ContainsCall> kCpuContains;

}  // namespace gatherops::boxes
