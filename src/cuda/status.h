#pragma once

#include <cuda_runtime.h>

#include <new>
#include <stdexcept>

#include "core/text.h"

namespace gatherops::cuda {

inline void check(cudaError_t status, const char* doing) {
  if (status == cudaSuccess) return;
  (void)cudaGetLastError();  // Or the next call would report it again.
  if (status == cudaErrorMemoryAllocation) throw std::bad_alloc();
  throw std::runtime_error(
      concat("gatherops: CUDA failed while ", doing, ": ", cudaGetErrorString(status)));
}

}  // namespace gatherops::cuda
