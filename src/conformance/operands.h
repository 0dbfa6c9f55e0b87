#pragma once

#include <optional>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "conformance/harness.h"
#include "conformance/random.h"

namespace gatherops::conformance {

using Views = std::span<const MutableTensorView>;

/// Collects operands, and tells each one's place among the views.
class Operands {
 public:
  explicit Operands(int seed, std::optional<DType> fixed = {}) : random(seed) {
    if (fixed) dtype = *fixed;
  }

  std::size_t add(std::string name, DType type, const Dims& shape,
                  std::optional<std::vector<double>> values = std::nullopt) {
    list.push_back(
        {std::move(name), type, shape,
         aligned ? random.pick({Layout::kContiguous, Layout::kMirrored}) : random.layout(),
         std::move(values)});
    return list.size() - 1;
  }
  std::size_t add_random(std::string name, DType type, const Dims& shape, double bound = 1) {
    return add(std::move(name), type, shape, random.reals(shape, -bound, bound));
  }
  std::size_t add_indices(std::string name, const Dims& shape, const std::vector<Index>& values) {
    return add(std::move(name), random.pick({DType::kInt32, DType::kInt64}), shape,
               std::vector<double>(values.begin(), values.end()));
  }

  Random random;
  DType dtype = random.data_dtype();
  bool aligned = false;  ///< Keeps to layouts whose rows suit 16-byte accesses.
  std::vector<Operand> list;
};

}  // namespace gatherops::conformance
