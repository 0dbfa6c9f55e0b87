#pragma once

#include "cuda/chooser.h"
#include "ops/sparse/lookup/call.h"

namespace gatherops::sparse {

extern const cuda::Chooser<FindCall> kCudaFind;
extern const cuda::Chooser<UniqueCall, UniqueResult> kCudaUnique;
extern const cuda::Chooser<GatherCall> kCudaGather;
extern const cuda::Chooser<ScatterCall> kCudaScatter;

}  // namespace gatherops::sparse
