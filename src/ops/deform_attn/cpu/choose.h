#pragma once

#include "ops/deform_attn/problem.h"
#include "simd/chooser.h"

namespace gatherops::deform {

extern const simd::Chooser<ForwardProblem> kCpuForward;
extern const simd::Chooser<BackwardProblem> kCpuBackward;

}  // namespace gatherops::deform
