#pragma once

// Reading indices back would make the host wait. So a kernel that meets a bad one records the rule
// in a word of host memory, one for each device, and a later call throws it.

#include <cstdint>
#include <string>
#include <string_view>

#include "gatherops/error.h"

namespace gatherops::cuda {

/// An earlier call's fault. The call that throws it has not started.
class RecordedFault : public Error {
 public:
  explicit RecordedFault(const std::string& message) : Error(Kind::kValue, message) {}
};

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

Alarm alarm_for(int device, std::string_view op);

/// Throws RecordedFault for a fault that a kernel has recorded by now, and forgets it. It never
/// waits.
void throw_recorded_fault(int device);

}  // namespace gatherops::cuda
