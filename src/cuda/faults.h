#pragma once

// Reading indices back would make the host wait. So a kernel that meets a bad one records the rule
// in a word of host memory, one for each device, and a later call throws it.

#include <string>
#include <string_view>

#include "core/alarm.h"
#include "gatherops/error.h"

namespace gatherops::cuda {

/// An earlier call's fault. The call that throws it has not started.
class RecordedFault : public Error {
 public:
  explicit RecordedFault(const std::string& message) : Error(Kind::kValue, message) {}
};

Alarm alarm_for(int device, std::string_view op);

/// Throws RecordedFault for a fault that a kernel has recorded by now, and forgets it. It never
/// waits.
void throw_recorded_fault(int device);

}  // namespace gatherops::cuda
