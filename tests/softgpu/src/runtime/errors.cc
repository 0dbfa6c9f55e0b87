#include <cstdio>
#include <cstdlib>
#include <utility>

#include "machine/watcher.h"
#include "runtime/api.h"

namespace softgpu {
namespace {

bool is_broken = false;
int faults = 0;

/// A program that swallows an error must still fail.
[[gnu::destructor]] void fail_after_faults() {
  if (faults + hazard_count() == 0) return;
  print(concat(faults, " fault(s) and ", hazard_count(), " hazard(s) on the device"));
  std::fflush(nullptr);
  std::_Exit(70);
}

}  // namespace

void print(const std::string& line) { std::fputs(concat("softgpu: ", line, "\n").c_str(), stderr); }

void refuse_loudly(cudaError_t status, const std::string& why) {
  print(concat("REFUSED: ", why));
  throw Refusal{status};
}

void report_fault(const std::string& what) {
  print(concat("FAULT: ", what));
  is_broken = true;
  ++faults;
}

void check_health() {
  if (!is_broken) return;
  is_broken = !settings().keep_going;
  throw Refusal{cudaErrorLaunchFailure};
}

std::recursive_mutex& api_lock() {
  static auto* const lock = new std::recursive_mutex();
  return *lock;
}

cudaError_t& last_error() {
  thread_local cudaError_t error = cudaSuccess;
  return error;
}

Totals& totals() {
  static Totals all{};
  return all;
}

}  // namespace softgpu

using namespace softgpu;  // NOLINT(google-build-using-namespace)

cudaError_t cudaGetLastError() { return std::exchange(last_error(), cudaSuccess); }
cudaError_t cudaPeekAtLastError() { return last_error(); }
const char* cudaGetErrorName(cudaError_t status) { return cudaGetErrorString(status); }

const char* cudaGetErrorString(cudaError_t status) {
  switch (status) {
    case cudaSuccess:
      return "no error";
    case cudaErrorInvalidValue:
      return "invalid argument";
    case cudaErrorMemoryAllocation:
      return "out of memory";
    case cudaErrorInvalidConfiguration:
      return "invalid configuration argument";
    case cudaErrorInvalidDevice:
      return "invalid device ordinal";
    case cudaErrorNoKernelImageForDevice:
      return "no kernel image is available";
    case cudaErrorInvalidResourceHandle:
      return "invalid resource handle";
    case cudaErrorNotReady:
      return "device not ready";
    case cudaErrorLaunchOutOfResources:
      return "too many resources requested for launch";
    case cudaErrorLaunchFailure:
      return "a fault on the device, which softgpu has printed";
    case cudaErrorNotSupported:
      return "softgpu does not model this call";
    case cudaErrorStreamCaptureUnsupported:
      return "operation not permitted when stream is capturing";
    case cudaErrorStreamCaptureInvalidated:
      return "an earlier error spoilt the capture";
    default:
      return "an error of the CUDA runtime";
  }
}

/// Launches, host waits, and copies and fills, so far.
SOFTGPU_EXPORT void softgpu_totals(Totals* to) { *to = totals(); }

/// Stands for every entry point that is not modelled.
SOFTGPU_EXPORT int softgpu_missing(const char* name) {
  print(concat("REFUSED: ", name, " is not modelled"));
  return last_error() = cudaErrorNotSupported;
}
