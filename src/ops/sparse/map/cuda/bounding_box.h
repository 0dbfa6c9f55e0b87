#pragma once

// Copies a map's coordinates, and finds their box, which the host reads in the map's one wait.

#include "cuda/for_each.h"
#include "ops/sparse/cuda/pairs.h"
#include "ops/sparse/keys.h"

namespace gatherops::sparse {

/// It starts as bytes of kStart.
struct Bounds {
  static constexpr int kStart = 0x80;

  /// Of each column: the complement of its lowest value, and its highest. Both only grow.
  std::array<std::array<long long, 2>, kMaxColumns> of_columns;

  [[nodiscard]] constexpr Extent extent(int column) const {
    return {~of_columns[column][0], of_columns[column][1]};
  }
  [[nodiscard]] constexpr Box box(int columns) const {
    Box box;
    for (int column = 0; column < columns; ++column) box[column] = extent(column);
    return box;
  }
};

GATHEROPS_DEVICE void store_index(const View<2>& to, Index row, int column, Index value) {
  if (to.dtype == DType::kInt32) {
    *to.at<std::int32_t>(row, column) = static_cast<std::int32_t>(value);
  } else {
    *to.at<Index>(row, column) = value;
  }
}

/// For whole warps of a grid that has a thread for each row.
GATHEROPS_DEVICE void copy_and_measure(const View<2>& from, const View<2>& to, Index rows,
                                       int columns, Bounds& bounds) {
  const Index row = std::min(global_thread(), rows - 1);
  for (int column = 0; column < columns; ++column) {
    const long long value = from.index(row, column);
    if (row == global_thread()) store_index(to, row, column, value);
    const std::array<long long, 2> own{max_of_lanes(~value), max_of_lanes(value)};
    if (const int side = thread_index() % kWarp; side < 2) {
      atomic_max(&bounds.of_columns[column][side], side == 0 ? own[0] : own[1]);
    }
  }
}

}  // namespace gatherops::sparse
