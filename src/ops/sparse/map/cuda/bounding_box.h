#pragma once

// Copies a map's coordinates, and finds their box, which the host reads in the map's one wait.

#include "cuda/for_each.h"
#include "ops/sparse/cuda/pairs.h"
#include "ops/sparse/keys.h"

namespace gatherops::sparse {

/// The coordinates' bounding box. memset it to kStart; atomicMin grows it.
struct Bounds {
  using Bits = unsigned long long;  // It is the type that atomics take.
  static constexpr int kStart = 0xFF;
  static constexpr Bits kSignBit = Bits{1} << 63;

  /// Of each column: its lowest value, and the complement of its highest, with the sign bits
  /// flipped.
  std::array<std::array<Bits, 2>, kMaxColumns> of_columns;

  [[nodiscard]] constexpr Extent extent(int column) const {
    return {static_cast<Index>(of_columns[column][0] ^ kSignBit),
            ~static_cast<Index>(of_columns[column][1] ^ kSignBit)};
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

/// For whole warps, whose threads may have rows past the last.
GATHEROPS_DEVICE void copy_and_measure(const View<2>& from, const View<2>& to, Index own_row,
                                       Index rows, int columns, Bounds& bounds) {
  const Index row = std::min(own_row, rows - 1);
  for (int column = 0; column < columns; ++column) {
    const long long value = from.index(row, column);
    if (row == own_row) store_index(to, row, column, value);
    const std::array<long long, 2> own{max_of_lanes(~value), max_of_lanes(value)};
    if (const int side = thread_index() % kWarp; side < 2) {
      atomic_min(&bounds.of_columns[column][side],
                 ~static_cast<Bounds::Bits>(side == 0 ? own[0] : own[1]) ^ Bounds::kSignBit);
    }
  }
}

}  // namespace gatherops::sparse
