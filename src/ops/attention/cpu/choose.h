#pragma once

#include "ops/attention/append_plan.h"
#include "ops/attention/problem.h"
#include "simd/chooser.h"

namespace gatherops::attend {

extern const simd::Chooser<Problem> kCpuAttention;
extern const simd::Chooser<BackwardProblem> kCpuAttentionBackward;
extern const simd::Chooser<MergeCall> kCpuMerge;
extern const simd::Chooser<MergeBackwardCall> kCpuMergeBackward;
extern const simd::Chooser<CacheWriteProblem> kCpuCacheWrite;
extern const simd::Chooser<AppendCall> kCpuAppendPlan;

}  // namespace gatherops::attend
