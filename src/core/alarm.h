#pragma once

// How a CUDA kernel reports a bad index. cuda/faults.h has the host's side.

#include <cstdint>

namespace gatherops::cuda {

enum class Rule : std::uint8_t {
  kNone,
  kPosition,
  kSlotInCache,
  kSlotOnce,
  kScale,
  kFiniteForInt8,
  kQueryOffsets,
  kKeyOffsets,
  kKeysInMask,
  kKvLens,
  kQOffset,
  kPage,
  kLevels,
  kKernelMap,
  kSortedSites,
  kLinkedRow,
  kSample,
  kCloudOffsets,
};

struct Alarm {
  unsigned* word = nullptr;
  unsigned op_code = 0;

#ifdef __CUDACC__
  /// The first fault stays until the host has taken it.
  __device__ void raise(Rule rule) const {
    atomicCAS(word, 0U, op_code | static_cast<unsigned>(rule));
  }
#endif
};

}  // namespace gatherops::cuda
