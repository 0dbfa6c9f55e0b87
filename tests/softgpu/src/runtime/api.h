#pragma once

// What every entry point shares: one lock, the errors, and the thread's context.

#pragma GCC visibility push(default)
#include <cuda_runtime_api.h>
#pragma GCC visibility pop

#include <mutex>

#include "settings.h"
#include "softgpu.h"

#define SOFTGPU_EXPORT extern "C" __attribute__((visibility("default")))

namespace softgpu {

/// An error that a call returns, as CUDA's would.
struct Refusal : std::exception {
  explicit Refusal(cudaError_t given) : status(given) {}
  cudaError_t status;
};

inline void require(bool condition, cudaError_t status) {
  if (!condition) throw Refusal{status};
}

/// For a mistake that a correct program does not make, and so is also printed.
[[noreturn]] void refuse_loudly(cudaError_t status, const std::string& why);
/// For a fault on the device. Every later call fails, and so does the process.
void report_fault(const std::string& what);
void print(const std::string& line);

std::recursive_mutex& api_lock();
cudaError_t& last_error();
/// Throws once a kernel has faulted.
void check_health();

template <class Body>
cudaError_t call(const Body& body) {
  const std::scoped_lock locked(api_lock());
  try {
    try {
      body();
    } catch (const Fault& fault) {
      report_fault(fault.what());
    }
    check_health();
    return cudaSuccess;
  } catch (const Refusal& refusal) {
    return last_error() = refusal.status;
  }
}

/// Gives the thread a context on device 0 if it has none, as most calls do.
int current_device();

}  // namespace softgpu
