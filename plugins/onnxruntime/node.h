#pragma once

// One node of a graph, and one run of it, in the library's own types.

#include <onnxruntime_c_api.h>

#include <cstdint>
#include <functional>
#include <optional>
#include <span>
#include <string_view>
#include <vector>

#include "gatherops/gatherops.h"

namespace gatherops::ort {

/// Of ONNX Runtime's C API. Later runtimes keep serving it.
constexpr std::uint32_t kApiVersion = 17;
/// The CUDA nodes need this one, for their scratch memory.
constexpr std::uint32_t kCudaApiVersion = 18;

/// Set when the library is registered.
inline const OrtApi* api = nullptr;

/// Throws the message of a failure.
void check(OrtStatus* status);

class Attributes {
 public:
  explicit Attributes(const OrtKernelInfo* info) : info_(info) {}

  [[nodiscard]] std::optional<std::int64_t> integer(const char* name) const;
  [[nodiscard]] bool flag(const char* name) const { return integer(name).value_or(0) != 0; }
  [[nodiscard]] std::optional<std::vector<std::int64_t>> integers(const char* name) const;

 private:
  const OrtKernelInfo* info_;
};

class Run final : Executor, TensorFactory {
 public:
  /// `inputs` has the letters of Operator::inputs.
  Run(OrtKernelContext* run, std::string_view inputs, bool on_gpu);

  /// ONNX Runtime's threads, stream and GPU memory.
  [[nodiscard]] const Context& context() const { return context_; }

  [[nodiscard]] TensorView input(std::size_t index) const;
  [[nodiscard]] std::optional<TensorView> optional_input(std::size_t index) const;

  /// A few numbers that the operator keeps on the host. `count` is how many there must be.
  template <class T>
  [[nodiscard]] std::span<const T> numbers(std::size_t index,
                                           std::optional<std::int64_t> count = {}) const {
    const TensorView view = host_input(index, kDTypeOf<T>, count);
    return {static_cast<const T*>(view.data()), static_cast<std::size_t>(view.shape()[0])};
  }

  [[nodiscard]] MutableTensorView output(std::size_t index, const Dims& shape) const;

  /// For a contiguous result whose size was not known beforehand.
  void copy_to_output(std::size_t index, const TensorView& result) const;

 private:
  [[nodiscard]] TensorView host_input(std::size_t index, DType dtype,
                                      std::optional<std::int64_t> count) const;

  [[nodiscard]] int num_threads() const override;
  void run(int count, Job job, void* state) override;
  /// From the CUDA provider's arena.
  [[nodiscard]] Tensor empty(DType dtype, const Dims& shape, Device device) override;

  OrtKernelContext* run_;
  std::string_view inputs_;
  bool on_gpu_;
  Context context_;
};

/// A node with its attributes read. Several runs may call it at once.
using Kernel = std::function<void(const Run&)>;

}  // namespace gatherops::ort
