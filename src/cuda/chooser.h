#pragma once

#include <cstdint>

#include "core/chooser.h"
#include "cuda/queue.h"
#include "cuda/runtime.h"

namespace gatherops::cuda {

template <class Call, class Result = void>
using Chooser = gatherops::Chooser<Call, Capabilities, Queue, Result>;

/// Whether the last axis can be read in whole, aligned packs of 16 bytes.
inline bool has_aligned_packs(const TensorView& view) {
  const Index pack = 16 / size_of(view.dtype());
  const int last = view.rank() - 1;
  bool aligned = reinterpret_cast<std::uintptr_t>(view.data()) % 16 == 0 &&
                 view.strides()[last] == 1 && view.shape()[last] % pack == 0;
  for (int axis = 0; axis < last; ++axis) {
    aligned &= view.shape()[axis] == 1 || view.strides()[axis] % pack == 0;
  }
  return aligned;
}

template <class... Views>
bool all_aligned(const Views&... views) {
  return (has_aligned_packs(views) && ...);
}

}  // namespace gatherops::cuda

// A build without CUDA keeps the choosers, and so knows the kernels' names, but needs no stubs.
#ifdef GATHEROPS_WHY_NO_CUDA
#define GATHEROPS_CUDA_KERNEL(chooser, entry) .name = #entry, .run = nullptr
#else
#define GATHEROPS_CUDA_KERNEL GATHEROPS_KERNEL
#endif

// So does one without sm_90, for Hopper's kernels.
#ifdef GATHEROPS_WITHOUT_SM90
#define GATHEROPS_SM90_KERNEL(chooser, entry) .name = #entry, .run = nullptr
#define GATHEROPS_HAS_SM90 false
#else
#define GATHEROPS_SM90_KERNEL GATHEROPS_CUDA_KERNEL
#define GATHEROPS_HAS_SM90 true
#endif
