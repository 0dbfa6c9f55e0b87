#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "core/views.h"
#include "gatherops/tensor.h"

namespace gatherops::conformance {

enum class Layout : std::uint8_t {
  kContiguous,
  kPadded,     ///< A gap after each run of the last axis, so that rows are unaligned.
  kScattered,  ///< Axes in reverse order, with a gap after each element.
  kMirrored,   ///< Negative strides on every axis but the last.
};

/// A tensor with guard bytes before it, after it and in its gaps. Guards and unwritten elements
/// read as NaN in every floating dtype, so a stray read shows in the result.
class GuardedTensor {
 public:
  GuardedTensor(DType dtype, const Dims& shape, Layout layout);

  [[nodiscard]] MutableTensorView view() {
    return {bytes_.data() + origin_, dtype_, shape_, strides_};
  }

  /// With the guards.
  [[nodiscard]] std::span<std::byte> bytes() { return bytes_; }

  /// Values are in row-major order.
  void assign(std::span<const double> values);
  [[nodiscard]] std::vector<double> values() const;

  [[nodiscard]] bool guards_intact() const;
  [[nodiscard]] bool same_bytes(const GuardedTensor& other) const { return bytes_ == other.bytes_; }

 private:
  [[nodiscard]] std::vector<Index> element_offsets() const;

  DType dtype_;
  Dims shape_;
  Dims strides_;
  Index origin_;
  std::vector<std::byte> bytes_;
};

}  // namespace gatherops::conformance
