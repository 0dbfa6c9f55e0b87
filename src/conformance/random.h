#pragma once

#include <cstdint>
#include <initializer_list>
#include <random>
#include <vector>

#include "conformance/guarded_tensor.h"

namespace gatherops::conformance {

/// Seeded draws for making cases. The standard distributions differ between libraries, and a case's
/// number should mean the same everywhere.
class Random {
 public:
  explicit Random(std::uint64_t seed) : engine_(seed) {}

  /// Both ends included.
  Index integer(Index low, Index high) {
    return low + static_cast<Index>(engine_() % static_cast<std::uint64_t>(high - low + 1));
  }

  double real(double low, double high) {
    return low + (high - low) * static_cast<double>(engine_() >> 11) * 0x1p-53;
  }

  bool chance(double probability) { return real(0, 1) < probability; }

  template <class T>
  T pick(std::initializer_list<T> choices) {
    return choices.begin()[integer(0, std::ssize(choices) - 1)];
  }

  DType data_dtype() {
    return chance(0.05)
               ? DType::kFloat64
               : pick({DType::kFloat32, DType::kFloat32, DType::kFloat16, DType::kBFloat16});
  }

  Layout layout() {
    return chance(0.5) ? Layout::kContiguous
                       : pick({Layout::kPadded, Layout::kScattered, Layout::kMirrored});
  }

  std::vector<double> reals(const Dims& shape, double low, double high) {
    std::vector<double> values(element_count(shape));
    for (double& value : values) value = real(low, high);
    return values;
  }

 private:
  std::mt19937_64 engine_;
};

}  // namespace gatherops::conformance
