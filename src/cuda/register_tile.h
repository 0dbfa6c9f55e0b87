#pragma once

// Matrices in a warp's registers, laid out as mma.sync leaves its sums. Every loop here is
// unrolled, as an index that varies would move the tile to local memory.

#include "cuda/shared_tile.h"

namespace gatherops::cuda {

/// A lane holds every eighth row, and two neighbouring columns of every eight. So each row is
/// shared by a quad of four lanes.
template <class Real, int kRows, int kColumns>
struct RegisterTile {
  static_assert(kRows % 16 == 0 && kColumns % 8 == 0);
  static constexpr int kLaneRows = kRows / 8;
  static constexpr int kLaneColumns = kColumns / 4;

  /// A number for each of this lane's rows.
  using RowVector = std::array<Real, kLaneRows>;

  /// Where this lane's element (i, j) lies in the tile.
  GATHEROPS_DEVICE static int row_of(int i) { return lane_index() / 4 + 8 * i; }
  GATHEROPS_DEVICE static int column_of(int j) { return lane_index() % 4 * 2 + column_step(j); }
  /// column_of(j) - column_of(0), which is a constant.
  static constexpr int column_step(int j) { return j / 2 * 8 + j % 2; }

  GATHEROPS_DEVICE Real& operator()(int i, int j) {
    return fragments[i / 2][j / 2][i % 2 * 2 + j % 2];
  }
  GATHEROPS_DEVICE Real operator()(int i, int j) const {
    return fragments[i / 2][j / 2][i % 2 * 2 + j % 2];
  }

  /// Calls `body(i, j)` for each of this lane's elements.
  template <class Body>
  GATHEROPS_DEVICE static void for_each(const Body& body) {
    GATHEROPS_UNROLL
    for (int i = 0; i < kLaneRows; ++i) {
      GATHEROPS_UNROLL
      for (int j = 0; j < kLaneColumns; ++j) body(i, j);
    }
  }

  GATHEROPS_DEVICE void operator+=(const RegisterTile& other) {
    for_each([&](int i, int j) { (*this)(i, j) += other(i, j); });
  }

  /// Of 16 x 8 each.
  std::array<std::array<std::array<Real, 4>, kColumns / 8>, kRows / 16> fragments;
};

/// The largest of `start` and of each whole row, in all lanes of its quad. Ignores NaN.
template <class Tile>
GATHEROPS_DEVICE Tile::RowVector row_max(const Tile& tile, typename Tile::RowVector start) {
  GATHEROPS_UNROLL
  for (int i = 0; i < Tile::kLaneRows; ++i) {
    GATHEROPS_UNROLL
    for (int j = 0; j < Tile::kLaneColumns; j += 2) {
      start[i] = std::fmax(start[i], std::fmax(tile(i, j), tile(i, j + 1)));
    }
    start[i] = max_of_lanes(start[i], 4);
  }
  return start;
}

/// This lane's part of each row's sum. A loop can add such parts up, and call sum_of_quad once.
template <class Tile>
GATHEROPS_DEVICE Tile::RowVector row_sum(const Tile& tile) {
  typename Tile::RowVector sums{};
  Tile::for_each([&](int i, int j) {
    if (j % 2 == 0) sums[i] += tile(i, j) + tile(i, j + 1);
  });
  return sums;
}

GATHEROPS_DEVICE float sum_of_quad(float part) { return sum_of_lanes(part, 4); }

/// Each element x becomes 2^((x - its row's origin) * scale), by one multiply-add. A whole warp
/// calls it.
template <class Tile>
GATHEROPS_DEVICE void exp2(Tile& tile, typename Tile::RowVector origin, float scale) {
  // The rounding of a far origin's product would be enough to overflow, so that one is subtracted
  // first.
  const auto is_far = [&](int i) { return std::fabs(origin[i] * scale) > 0x1p12F; };
  bool any_far = false;
  GATHEROPS_UNROLL
  for (int i = 0; i < Tile::kLaneRows; ++i) any_far |= is_far(i);
  if (ballot(any_far) != 0) {
    Tile::for_each([&](int i, int j) { tile(i, j) -= is_far(i) ? origin[i] : 0; });
    GATHEROPS_UNROLL
    for (int i = 0; i < Tile::kLaneRows; ++i) origin[i] = is_far(i) ? 0 : origin[i];
  }
  Tile::for_each([&](int i, int j) {
    tile(i, j) = fast_exp2(std::fma(tile(i, j), scale, -origin[i] * scale));
  });
}

template <class Tile>
GATHEROPS_DEVICE void scale_rows(Tile& tile, const typename Tile::RowVector& factors) {
  Tile::for_each([&](int i, int j) { tile(i, j) *= factors[i]; });
}

/// A matrix of 16-bit T as the left operand of mma.sync, in blocks of 16 x 16.
template <class T, int kRows, int kDepth>
struct OperandTile {
  std::array<std::array<Words, kRows / 16>, kDepth / 16> blocks;
};

/// Needs no shuffle: two fragments of sums lie in the lanes just as one left operand does.
template <class T, int kRows, int kColumns>
GATHEROPS_DEVICE OperandTile<T, kRows, kColumns> to_operand(
    const RegisterTile<float, kRows, kColumns>& tile) {
  OperandTile<T, kRows, kColumns> operand;
  GATHEROPS_UNROLL
  for (int k = 0; k < kColumns / 16; ++k) {
    GATHEROPS_UNROLL
    for (int m = 0; m < kRows / 16; ++m) {
      const auto& left = tile.fragments[m][2 * k];
      const auto& right = tile.fragments[m][2 * k + 1];
      operand.blocks[k][m] = {narrow_pair<T>(left[0], left[1]), narrow_pair<T>(left[2], left[3]),
                              narrow_pair<T>(right[0], right[1]),
                              narrow_pair<T>(right[2], right[3])};
    }
  }
  return operand;
}

/// sums += left * (16 rows of b from `row` on, and its columns from `column` on).
template <class T, int kRows, int kColumns, class B>
GATHEROPS_DEVICE void add_block_product(RegisterTile<float, kRows, kColumns>& sums,
                                        const std::array<Words, kRows / 16>& left, const B& b,
                                        int row, int column) {
  GATHEROPS_UNROLL
  for (int n = 0; n < kColumns / 16; ++n) {
    const Words right = b.template load_block<true>(row, column + 16 * n);
    GATHEROPS_UNROLL
    for (int m = 0; m < kRows / 16; ++m) {
      mma<T>(sums.fragments[m][2 * n], left[m], right[0], right[1]);
      mma<T>(sums.fragments[m][2 * n + 1], left[m], right[2], right[3]);
    }
  }
}

/// sums += a * b, as in P V.
template <class T, int kRows, int kColumns, int kDepth>
GATHEROPS_DEVICE void add_product(RegisterTile<float, kRows, kColumns>& sums,
                                  const OperandTile<T, kRows, kDepth>& a,
                                  const SharedTile<T, kDepth, kColumns>& b) {
  GATHEROPS_UNROLL
  for (int k = 0; k < kDepth / 16; ++k) add_block_product<T>(sums, a.blocks[k], b, 16 * k, 0);
}

/// sums += (the rows of a from `first_row` on) * the transpose of b, as in Q K^T.
template <class T, int kRows, int kColumns, int kAllRows, int kDepth>
GATHEROPS_DEVICE void add_product_transposed(RegisterTile<float, kRows, kColumns>& sums,
                                             const SharedTile<T, kAllRows, kDepth>& a,
                                             int first_row,
                                             const SharedTile<T, kColumns, kDepth>& b) {
  GATHEROPS_UNROLL
  for (int k = 0; k < kDepth; k += 16) {
    std::array<Words, kRows / 16> left;
    GATHEROPS_UNROLL
    for (int m = 0; m < kRows / 16; ++m)
      left[m] = a.template load_block<false>(first_row + 16 * m, k);
    GATHEROPS_UNROLL
    for (int n = 0; n < kColumns / 16; ++n) {
      const Words right = b.load_block_by_rows(16 * n, k);
      GATHEROPS_UNROLL
      for (int m = 0; m < kRows / 16; ++m) {
        mma<T>(sums.fragments[m][2 * n], left[m], right[0], right[1]);
        mma<T>(sums.fragments[m][2 * n + 1], left[m], right[2], right[3]);
      }
    }
  }
}

}  // namespace gatherops::cuda
