#pragma once

#include <cuda_runtime_api.h>

#include <stdexcept>

#include "core/text.h"
#include "cuda/runtime.h"

namespace gatherops::cuda {

[[noreturn]] inline void fail(cudaError_t status, const char* doing) {
  (void)cudaGetLastError();  // Or the next call would report it again.
  if (status == cudaErrorMemoryAllocation) throw OutOfMemory();
  throw std::runtime_error(
      concat("gatherops: CUDA failed while ", doing, ": ", cudaGetErrorString(status)));
}

inline void check(cudaError_t status, const char* doing) {
  if (status != cudaSuccess) fail(status, doing);
}

}  // namespace gatherops::cuda
