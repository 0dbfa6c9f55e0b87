#pragma once

#include "cuda/chooser.h"
#include "ops/attention/append_plan.h"
#include "ops/attention/call.h"

namespace gatherops::attend {

extern const cuda::Chooser<Call> kCudaAttention;
extern const cuda::Chooser<BackwardCall> kCudaAttentionBackward;
extern const cuda::Chooser<MergeCall> kCudaMerge;
extern const cuda::Chooser<MergeBackwardCall> kCudaMergeBackward;
extern const cuda::Chooser<CacheWriteCall> kCudaCacheWrite;
extern const cuda::Chooser<AppendCall> kCudaAppendPlan;

}  // namespace gatherops::attend
