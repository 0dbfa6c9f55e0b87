#pragma once

#include <array>
#include <optional>
#include <string_view>

#include "core/arithmetic.h"
#include "core/simulation.h"
#include "core/text.h"
#include "gatherops/context.h"
#include "gatherops/error.h"
#include "gatherops/tensor.h"

namespace gatherops {

/// A tensor under the name that errors give it.
struct Argument {
  std::string_view name;
  const TensorView& view;
};

/// Whether an environment variable is "1".
bool is_switched_on(const char* variable);

/// Checks one call's arguments. Messages read "<op>: <argument> must <rule>, got <value>".
class Checker {
 public:
  explicit Checker(std::string_view op) : op_(op) {}

  /// Every tensor passes through input() or output() before any other check: they make sure that
  /// its view is sound and on the first one's device, and that no output shares memory with
  /// anything.
  void input(const Argument& argument) { admit(argument, false); }
  void output(const Argument& argument) { admit(argument, true); }

  /// An input that may also be on the CPU beside GPU tensors.
  void table(const Argument& argument);

  [[nodiscard]] std::string_view op() const { return op_; }
  [[nodiscard]] Device device() const { return count_ > 0 ? first().view.device() : Device{}; }
  [[nodiscard]] bool on_gpu() const { return device().type == DeviceType::kCuda; }
  /// Whether the values of indices are to be checked: on a GPU, only if the context asks.
  [[nodiscard]] bool reads_indices(const Context& context) const;

  /// `axes` spells out the expected shape, such as "[B, S, M, D]".
  void rank(const Argument& argument, int rank, std::string_view axes) const;
  void shape(const Argument& argument, const Dims& shape, std::string_view axes) const;

  void floating(const Argument& argument) const;
  void index(const Argument& argument) const;
  void dtype(const Argument& argument, DType dtype) const;
  /// The other's dtype, or float32 beside a 16-bit one.
  void same_or_float32(const Argument& argument, const Argument& other) const;
  void same_dtype(const Argument& argument, const Argument& other) const;

  /// same_dtype and shape together.
  void like(const Argument& argument, const Argument& other, const Dims& shape,
            std::string_view axes) const;

  /// Admits a gradient of `other`'s dtype. Returns nothing if it is not wanted or has no elements.
  [[nodiscard]] std::optional<MutableTensorView> gradient(
      std::string_view name, const std::optional<MutableTensorView>& view, const Argument& other,
      const Dims& shape);

  /// The view stretched to `shape` by NumPy's rules.
  [[nodiscard]] TensorView broadcast(const Argument& argument, const Dims& shape,
                                     std::string_view axes) const;

  /// Admits an input of indices and checks that it is a vector; `axes` names its length.
  void index_vector(const Argument& argument, std::string_view axes);

  /// The context's back end, never kAuto.
  [[nodiscard]] CpuBackend cpu_backend(const Context& context) const;

  template <class... Pieces>
  [[noreturn]] void fail(const Pieces&... parts) const {
    throw Error(Error::Kind::kValue, concat(op_, ": ", parts...));
  }

  template <class... Pieces>
  [[noreturn]] void fail_dtype(const Pieces&... parts) const {
    throw Error(Error::Kind::kDType, concat(op_, ": ", parts...));
  }

 private:
  struct Seen {
    std::string_view name;
    TensorView view;
    bool is_output;
  };

  // NOLINTNEXTLINE(bugprone-unchecked-optional-access)
  [[nodiscard]] const Seen& first() const { return *seen_[0]; }
  void admit(const Argument& argument, bool is_output);
  void sound_view(const Argument& argument) const;

  SimulatedThreads::InLibrary in_library_;  // Every call has a Checker from start to end.
  std::string_view op_;
  std::array<std::optional<Seen>, 20> seen_;  // Off the heap, which a one-token call would notice.
  std::size_t count_ = 0;
};

}  // namespace gatherops
