// A convolution's weights in the order that the register tiles read them.

#if defined(GATHEROPS_SPARSE_CPU_WEIGHTS_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef GATHEROPS_SPARSE_CPU_WEIGHTS_INL_H
#undef GATHEROPS_SPARSE_CPU_WEIGHTS_INL_H
#else
#define GATHEROPS_SPARSE_CPU_WEIGHTS_INL_H
#endif

#include <algorithm>

#include "core/parallel.h"
#include "core/scratch.h"
#include "core/token_rows.h"
#include "simd/gemm-inl.h"
#include "simd/rows-inl.h"
#include "simd/shuffles-inl.h"

HWY_BEFORE_NAMESPACE();
namespace gatherops::sparse::HWY_NAMESPACE {

using namespace simd::HWY_NAMESPACE;  // NOLINT(google-build-using-namespace)

/// For each tap, dense float panels of kPanelWidth columns, the last one only as wide as it needs.
class PackedWeights {
 public:
  /// `weight` is [*kernel_size, depth, columns], and not empty. With `in_pairs` it is bfloat16, and
  /// each float holds two steps of depth.
  PackedWeights(const Context& context, const TensorView& weight, bool in_pairs)
      : by_depth_(weight),
        by_column_(transposed(weight, weight.rank() - 2, weight.rank() - 1)),
        depth_(round_up(by_depth_.rows(), kLanes)),
        columns_(round_up(by_depth_.columns(), kLanes)),
        taps_(element_count(without_last(weight.shape(), 2))),
        floats_(context, taps_ * depth_ * columns_) {
    const int threads =
        useful_threads(context, 4.0 * static_cast<double>(taps_ * depth_ * columns_));
    const Scratch<float> staged(context, threads * kLanes * depth_);
    parallel_for(context, threads, taps_, [&](int worker, Index tap) HWY_ATTR {
      for (Index column = 0; column < columns_; column += kPanelWidth) {
        const Index width = std::min(kPanelWidth, columns_ - column);
        fill_panel(tap, column, width, &staged[worker * kLanes * depth_]);
        if (in_pairs) pack_columns(panel(tap, column), width, by_depth_.rows(), width);
      }
    });
  }

  [[nodiscard]] float* panel(Index tap, Index column) const {
    return &floats_[(tap * columns_ + column) * depth_];
  }

 private:
  void fill_panel(Index tap, Index first, Index width, float* staged) const {
    const Index columns = by_depth_.columns();
    const Rows rows = by_depth_.token(tap);
    if (rows.column_bytes == nullptr) {
      widen_rows(rows.column_range(first, std::min(width, columns - first)), by_depth_.rows(), 0,
                 panel(tap, first), width);
      return;
    }
    // The backward pass and spconv's layout both have the depth contiguous.
    for (Index column = first; column < first + width; column += kLanes) {
      const Index count = std::min(kLanes, columns - column);
      widen_rows(by_column_.token(tap).from_row(column), count, 0, staged, depth_);
      std::fill(staged + count * depth_, staged + kLanes * depth_, 0.0F);
      for (Index k = 0; k < depth_; k += kLanes) {
        transpose_square(staged + k, depth_, panel(tap, first) + k * width + column - first, width);
      }
    }
  }

  TokenRows by_depth_;
  TokenRows by_column_;
  Index depth_;
  Index columns_;
  Index taps_;
  Scratch<float> floats_;
};

}  // namespace gatherops::sparse::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
