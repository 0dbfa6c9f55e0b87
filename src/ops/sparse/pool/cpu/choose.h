#pragma once

#include "ops/sparse/pool/problem.h"
#include "simd/chooser.h"

namespace gatherops::sparse {

extern const simd::Chooser<PoolProblem> kCpuPool;
extern const simd::Chooser<PoolGradientProblem> kCpuPoolGradient;

}  // namespace gatherops::sparse
