#pragma once

#include <cstddef>
#include <new>
#include <optional>
#include <string>

// All that the library asks of the CUDA runtime. runtime.cc defines it, or absent.cc in a build
// without CUDA. Failures throw.

namespace gatherops::cuda {

/// The device's memory has run out.
class OutOfMemory : public std::bad_alloc {
 public:
  [[nodiscard]] const char* what() const noexcept override {
    return "gatherops: CUDA out of memory";
  }
};

/// The architectures that kernels were compiled for; empty in a build without CUDA.
std::string architectures();
/// Why kernels cannot run on a device, and what to do about it.
std::optional<std::string> refusal(int device);

/// Whether any card is new enough, and has a driver that is. It creates no context.
bool has_supported_card();

struct Capabilities {
  int architecture;  ///< 90 for sm_90.
  int shared_bytes;  ///< The most that one block may have.
  int processors;    ///< Multiprocessors.
};

/// Of a device that is not refused.
Capabilities capabilities(int device);

/// Whether a CUDA graph is capturing the stream.
bool is_capturing(int device, void* stream);

/// Keeps a device current while it lives, and then leaves the thread as it found it.
class DeviceScope {
 public:
  explicit DeviceScope(int device) : previous_(enter(device)) {}
  ~DeviceScope() {
    if (previous_) leave(*previous_);
  }
  DeviceScope(const DeviceScope&) = delete;
  DeviceScope& operator=(const DeviceScope&) = delete;

 private:
  /// The driver context to go back to, which may be null; nothing if the device was current.
  static std::optional<void*> enter(int device);
  static void leave(void* context) noexcept;

  std::optional<void*> previous_;
};

/// Usable by the work that `stream` is given from now on.
void* allocate(std::size_t bytes, void* stream);
/// After the stream's work so far; or without a stream, after all the device's work.
void release(void* data, int device, std::optional<void*> stream) noexcept;
void fill(void* data, int byte, std::size_t bytes, void* stream);
/// Between host and device, either way. Waits for the stream, so it throws during a capture.
void copy_and_wait(void* to, const void* from, std::size_t bytes, void* stream);

/// Lets kernels on the current device use a page of host memory for good, and returns its address
/// for them. It works during a capture.
void* map_host_page(void* page, std::size_t bytes);

struct Launch {
  const void* kernel;
  const void* argument;
  std::size_t blocks;
  int threads;
  std::size_t shared_bytes;
  void* stream;
};

void launch(const Launch& launch);

}  // namespace gatherops::cuda
