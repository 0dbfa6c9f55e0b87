#pragma once

#include "cuda/chooser.h"
#include "ops/sparse/pool/call.h"

namespace gatherops::sparse {

extern const cuda::Chooser<PoolCall> kCudaPool;
extern const cuda::Chooser<PoolGradientCall> kCudaPoolGradient;

}  // namespace gatherops::sparse
