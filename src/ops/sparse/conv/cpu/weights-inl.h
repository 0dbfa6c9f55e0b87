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

/// Copies a tap's weights to dense float panels of kPanelWidth columns. The last is only as wide as
/// it needs, so the panel of a column starts `column * depth()` floats after that of column 0.
class WeightPacker {
 public:
  /// `weight` is [*kernel_size, depth, columns], and not empty. With `in_pairs` it is bfloat16, and
  /// each float holds two steps of depth.
  WeightPacker(const TensorView& weight, bool in_pairs)
      : by_depth_(weight),
        by_column_(transposed(weight, weight.rank() - 2, weight.rank() - 1)),
        depth_(round_up(by_depth_.rows(), kLanes)),
        in_pairs_(in_pairs) {}

  /// Padded to whole vectors.
  [[nodiscard]] Index depth() const { return depth_; }

  /// `columns` starts on a panel, and `staged` has room for kLanes columns.
  HWY_NOINLINE void pack(Index tap, Range columns, float* to, float* staged) const {
    const Rows rows = by_depth_.token(tap);
    const Index depth = by_depth_.rows();
    const auto for_each_panel = [&](const auto& body) HWY_ATTR {
      for (const Range panel : Parts(columns, kPanelWidth))
        body(panel, round_up(panel.size(), kLanes), to + (panel.begin - columns.begin) * depth_);
    };
    if (rows.column_bytes == nullptr) {
      // A few rows at a time, so that memory is read nearly in order.
      for (const Range steps : Parts({0, depth}, 16)) {
        for_each_panel([&](Range panel, Index width, float* floats) HWY_ATTR {
          widen_rows(rows.column_range(panel.begin, panel.size()).from_row(steps.begin),
                     steps.size(), depth - steps.begin, floats + steps.begin * width, width);
        });
      }
    } else {
      // The backward pass and spconv's layout both have the depth contiguous.
      const Rows by_column = by_column_.token(tap);
      for_each_panel([&](Range panel, Index width, float* floats) HWY_ATTR {
        for (const Range run : Parts(panel, kLanes)) {
          widen_rows(by_column.from_row(run.begin), run.size(), 0, staged, depth_);
          std::fill(staged + run.size() * depth_, staged + kLanes * depth_, 0.0F);
          for (Index k = 0; k < depth_; k += kLanes)
            transpose_square(staged + k, depth_, floats + k * width + run.begin - panel.begin,
                             width);
        }
      });
    }
    if (!in_pairs_) return;
    for_each_panel([&](Range, Index width, float* floats)
                       HWY_ATTR { pack_columns(floats, width, depth, width); });
  }

 private:
  TokenRows by_depth_;
  TokenRows by_column_;
  Index depth_;
  bool in_pairs_;
};

/// Every tap's panels, packed once by all threads.
class SharedWeights {
 public:
  SharedWeights(const Context& context, const WeightPacker& packer, Index taps, Index columns)
      : depth_(packer.depth()),
        size_(depth_ * round_up(columns, kLanes)),
        floats_(context, taps * size_) {
    if (taps == 0) return;
    const int threads = useful_threads(context, 4.0 * static_cast<double>(taps * size_));
    const Index step = round_up(ceil_div(columns, ceil_div(Index{3} * threads, taps)), kPanelWidth);
    const Index parts = ceil_div(columns, step);
    const Scratch<float> staged(context, threads * kLanes * depth_);
    parallel_for(context, threads, taps * parts, [&](int worker, Index task) HWY_ATTR {
      const Range own = nth_range(task % parts, step, columns);
      packer.pack(task / parts, own, panel(task / parts, own.begin),
                  &staged[worker * kLanes * depth_]);
    });
  }

  [[nodiscard]] float* panel(Index tap, Index column) const {
    return &floats_[tap * size_ + column * depth_];
  }

 private:
  Index depth_;
  Index size_;  // Of a tap.
  Scratch<float> floats_;
};

}  // namespace gatherops::sparse::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
