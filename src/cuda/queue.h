#pragma once

#include <string_view>
#include <vector>

#include "core/arithmetic.h"
#include "cuda/faults.h"
#include "cuda/runtime.h"
#include "gatherops/context.h"
#include "gatherops/tensor.h"

namespace gatherops::cuda {

struct Grid {
  Index blocks;
  int threads;
  Index shared_bytes = 0;
};

/// One call's work on a GPU. It keeps the device current, and the scratch alive, while it lives.
class Queue {
 public:
  Queue(const Context& context, Device device, std::string_view op = {})
      : context_(context), device_(device), op_(op), scope_(device.index) {}

  /// Every kernel takes one struct. No blocks is no launch.
  template <class Arguments>
  void launch(void (*kernel)(Arguments), const Grid& grid, const Arguments& arguments) const {
    if (grid.blocks == 0) return;
    cuda::launch({.kernel = reinterpret_cast<const void*>(kernel),
                  .argument = static_cast<const void*>(&arguments),
                  .blocks = static_cast<std::size_t>(grid.blocks),
                  .threads = grid.threads,
                  .shared_bytes = static_cast<std::size_t>(grid.shared_bytes),
                  .stream = context_.stream});
  }

  /// Uninitialised, and aligned for 16-byte accesses.
  template <class T>
  [[nodiscard]] T* scratch(Index count) {
    return static_cast<T*>(scratch_bytes(count, sizeof(T)));
  }

  template <class T>
  [[nodiscard]] T* zeros(Index count) {
    T* const data = scratch<T>(count);
    fill(data, 0, count * sizeof(T), context_.stream);
    return data;
  }

  /// An uninitialised, contiguous tensor that outlives the call.
  [[nodiscard]] Tensor result(DType dtype, const Dims& shape) const;

  /// For the kernels of this call, to report a bad index with.
  [[nodiscard]] Alarm alarm() const { return alarm_for(device_.index, op_); }

  [[nodiscard]] const Context& context() const { return context_; }

 private:
  void* scratch_bytes(Index count, Index size);

  const Context& context_;
  Device device_;
  std::string_view op_;
  DeviceScope scope_;  // Before the scratch, which is released on this device.
  std::vector<Tensor> scratch_;
};

/// While it lives, the results that this thread frees go back after a stream's work, with no wait.
class ReleaseAfter {
 public:
  explicit ReleaseAfter(void* stream);
  ~ReleaseAfter();
  ReleaseAfter(const ReleaseAfter&) = delete;
  ReleaseAfter& operator=(const ReleaseAfter&) = delete;
};

/// A CPU view as it is. For one on a GPU, it waits for the stream and gives a copy with the same
/// strides.
Tensor on_host(const Context& context, const TensorView& view);

}  // namespace gatherops::cuda
