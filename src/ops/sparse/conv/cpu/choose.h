#pragma once

#include "ops/sparse/conv/problem.h"
#include "simd/chooser.h"

namespace gatherops::sparse {

extern const simd::Chooser<ConvProblem> kCpuConv;
extern const simd::Chooser<WeightGradientProblem> kCpuWeightGradient;
extern const simd::Chooser<ConvProblem> kCpuDepthwise;
extern const simd::Chooser<WeightGradientProblem> kCpuDepthwiseGradient;
extern const simd::Chooser<BiasGradientProblem> kCpuBiasGradient;

}  // namespace gatherops::sparse
