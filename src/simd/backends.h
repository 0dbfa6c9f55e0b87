#pragma once

#include <string>
#include <string_view>

#include "gatherops/context.h"

namespace gatherops::simd {

/// Whether the processor and the operating system support a back end. False for kAuto.
bool can_run(CpuBackend backend);

/// "avx2, sse2, reference", for messages.
std::string available_names();

/// The runnable back end with this name, in any letter case. Otherwise throws an Error that blames
/// `source`.
CpuBackend backend_named(std::string_view name, std::string_view source);

}  // namespace gatherops::simd
