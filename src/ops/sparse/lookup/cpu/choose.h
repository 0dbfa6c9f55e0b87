#pragma once

#include "ops/sparse/lookup/call.h"
#include "simd/chooser.h"

namespace gatherops::sparse {

extern const simd::Chooser<FindCall> kCpuFind;
extern const simd::Chooser<UniqueCall, UniqueResult> kCpuUnique;
extern const simd::Chooser<GatherCall> kCpuGather;
extern const simd::Chooser<ScatterCall> kCpuScatter;

}  // namespace gatherops::sparse
