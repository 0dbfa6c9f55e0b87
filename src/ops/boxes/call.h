#pragma once

// The checked arguments of the box operators, on any device.

#include <cstdint>
#include <cstring>
#include <optional>

#include "gatherops/tensor.h"
#include "ops/boxes/geometry.h"

namespace gatherops::boxes {

struct OverlapCall {
  TensorView a;
  TensorView b;
  MutableTensorView output;  ///< [N, M], or [N, 1] if aligned. Never empty.
  BoxFormat format;
  bool is_aligned;
  bool divides_by_union;
};

GATHEROPS_PORTABLE double overlap_of(const Box& a, const Box& b, bool divides_by_union) {
  return divides_by_union ? iou_of(a, b) : shared_volume(a, b);
}

struct NmsCall {
  TensorView boxes;
  TensorView scores;
  std::optional<TensorView> labels;
  BoxFormat format;
  double threshold;
  Index max_boxes;  ///< At most the number of boxes.

  /// Of the keys from rank_key.
  [[nodiscard]] int key_bits() const { return scores.dtype() == DType::kFloat64 ? 64 : 32; }
};

/// An unsigned key that falls as the score rises. NaN has the lowest, and both zeros have one.
GATHEROPS_PORTABLE std::uint64_t rank_key(double score, int key_bits) {
  if (std::isnan(score)) return 0;
  const double wide = std::abs(score);
  const auto narrow = static_cast<float>(wide);
  std::uint64_t magnitude = 0;
  if (key_bits == 64) {
    memcpy(&magnitude, &wide, sizeof(wide));
  } else {
    memcpy(&magnitude, &narrow, sizeof(narrow));
  }
  const std::uint64_t zero = std::uint64_t{1} << (key_bits - 1);
  return score < 0 ? zero + magnitude : zero - magnitude;
}

struct ContainsCall {
  TensorView boxes;
  TensorView points;
  MutableTensorView output;  ///< [M, N] bool, or [M, 1] int64 for the first box. Never empty.
  BoxFormat format;
  double margin;

  [[nodiscard]] bool wants_first() const { return output.dtype() == DType::kInt64; }
};

template <class Table>
GATHEROPS_PORTABLE bool holds_point(const Box& box, const Table& points, Index point,
                                    BoxFormat format, double margin) {
  const auto number = [&](Index column) { return points.template get<double>(point, column); };
  return holds(box, {number(0), number(1)}, format.has_height ? number(2) : 0, margin);
}

}  // namespace gatherops::boxes
