#pragma once

#include <cstddef>
#include <optional>
#include <string>

// All that the library asks of the CUDA runtime. Three files define it: runtime.cu for real cards,
// absent.cc for a build without CUDA, and the tests' emulator. Failures throw.

namespace gatherops::cuda {

/// The architectures that kernels were compiled for; empty in a build without CUDA.
std::string architectures();
/// Why kernels cannot run on a device, and what to do about it.
std::optional<std::string> refusal(int device);
/// Makes a device current, and returns the one that was.
int select_device(int device);

/// Usable by the work that `stream` is given from now on.
void* allocate(std::size_t bytes, void* stream);
/// After the stream's work so far; or without a stream, after all the device's work.
void release(void* data, int device, std::optional<void*> stream) noexcept;
void fill(void* data, int byte, std::size_t bytes, void* stream);
/// Between host and device, either way. Waits for the stream.
void copy_and_wait(void* to, const void* from, std::size_t bytes, void* stream);

struct Launch {
  void (*kernel)();
  /// Calls the kernel as a plain function, which only the emulator can.
  void (*call)(void (*kernel)(), const void* argument);
  const void* argument;
  std::size_t blocks;
  int threads;
  std::size_t shared_bytes;
  void* stream;
};

void launch(const Launch& launch);

}  // namespace gatherops::cuda
