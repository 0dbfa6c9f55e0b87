#pragma once

#include "ops/rope/problem.h"
#include "simd/chooser.h"

namespace gatherops::rotary {

extern const simd::Chooser<Problem> kCpuRope;
extern const simd::Chooser<TableCall> kCpuTable;

}  // namespace gatherops::rotary
