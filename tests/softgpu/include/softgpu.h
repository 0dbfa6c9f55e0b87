#pragma once

// What a test can ask the software GPU, beyond CUDA's own API.

#include <cstdint>
#include <string>
#include <vector>

#pragma GCC visibility push(default)
namespace softgpu {

/// What the process has asked of the device.
struct Totals {
  std::uint64_t launches;
  std::uint64_t waits;
  std::uint64_t copies_and_fills;
};

Totals& totals();

/// The demangled names of the `__global__` functions that are loaded and were never launched.
std::vector<std::string> unlaunched_functions();

}  // namespace softgpu
#pragma GCC visibility pop
