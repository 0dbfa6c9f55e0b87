#pragma once

// The tiled matrix product behind the convolution and its weight gradient: on tensor cores for
// 16-bit data, and otherwise by multiply-adds on sums that lie in the lanes in the same way.

#include "core/views.h"
#include "cuda/chooser.h"
#include "cuda/register_tile.h"
#include "ops/sparse/cuda/pairs.h"

namespace gatherops::sparse {

constexpr int kThreads = 128;
constexpr int kStages = 3;

/// The depth of one step of the product.
template <class T>
constexpr int kDepth = 4 * kPack<T>;

template <class T, int kColumns>
using WarpSums = RegisterTile<Sum<T>, 32, kColumns>;

/// Adds one step. `b` is [depth, columns], and `a` is [rows, depth] or with kTransposed the
/// reverse. The step is summed by itself first: tensor cores truncate, which a long sum would show.
template <class T, int kColumns, bool kTransposed, class A, class B>
GATHEROPS_DEVICE void add_step(WarpSums<T, kColumns>& sums, const A& a, int row, const B& b,
                               int column) {
  WarpSums<T, kColumns> step{};
  if constexpr (sizeof(T) == 2) {
    GATHEROPS_UNROLL
    for (int k = 0; k < kDepth<T>; k += 16) {
      std::array<Words, 2> left;
      GATHEROPS_UNROLL
      for (int m = 0; m < 2; ++m) {
        const int first = row + 16 * m;
        const Words w = kTransposed ? a.template load_block<true>(k, first)
                                    : a.template load_block<false>(first, k);
        left[m] = kTransposed ? Words{w[0], w[2], w[1], w[3]} : w;
      }
      add_block_product<T>(step, left, b, k, column);
    }
  } else {
    GATHEROPS_NO_UNROLL
    for (int k = 0; k < kDepth<T>; ++k) {
      std::array<T, 4> left;
      GATHEROPS_UNROLL
      for (int i = 0; i < 4; ++i) {
        const int at = row + step.row_of(i);
        left[i] = kTransposed ? a.at(k, at) : a.at(at, k);
      }
      GATHEROPS_UNROLL
      for (int j = 0; j < kColumns / 4; ++j) {
        const T right = b.at(k, column + step.column_of(j));
        GATHEROPS_UNROLL
        for (int i = 0; i < 4; ++i) step(i, j) += left[i] * right;
      }
    }
  }
  sums += step;
}

/// Calls `body(row, column, first, second)` for each two neighbouring sums of this lane.
template <class Sums, class Body>
GATHEROPS_DEVICE void for_each_two(const Sums& sums, const Body& body) {
  Sums::for_each([&](int i, int j) {
    if (j % 2 == 0) body(Sums::row_of(i), Sums::column_of(j), sums(i, j), sums(i, j + 1));
  });
}

/// Calls `load(stage)` for each step, a few steps before `use(stage)`. Ends with a barrier.
template <class Load, class Use>
GATHEROPS_DEVICE void run_pipeline(int steps, Load load, const Use& use) {
  GATHEROPS_NO_UNROLL
  for (int step = 1 - kStages; step < steps; ++step) {
    if (step >= 0) {
      finish_copies<kStages - 2>();
      sync_block();
    }
    if (step + kStages - 1 < steps) load((step + kStages - 1) % kStages);
    close_copy_group();
    if (step >= 0) use(step % kStages);
  }
  sync_block();
}

/// A matrix whose rows are gathered into tiles.
struct Gathered {
  Gathered(const TensorView& matrix)
      : view(matrix), columns(matrix.shape()[1]), aligned(has_aligned_packs(matrix)) {}

  /// Zeros for no row, and past the last column.
  template <class T>
  GATHEROPS_DEVICE void load(void* to, Row row, Index column) const {
    const bool valid = row != kNoRow && column < columns;
    const T* const from = valid ? view.at<T>(row, column) : view.at<T>();
    if (aligned) {
      start_copy(to, from, valid);
    } else {
      store16_shared(to, load_pack<false>(from, view.step(), valid ? columns - column : 0));
    }
  }

  View<2> view;
  Index columns;
  bool aligned;
};

/// A [*kernel_size, rows, columns] tensor.
struct TapMatrices {
  TapMatrices(const TensorView& tensor)
      : taps(without_last(tensor.shape(), 2), {&tensor}), matrix(tensor) {}

  [[nodiscard]] GATHEROPS_DEVICE Index offset(Index tap, Index row, Index column) const {
    return taps.offsets(tap)[0] + matrix.offset(row, column);
  }

  LeadingAxes<1> taps;
  View<2> matrix;
};

}  // namespace gatherops::sparse
