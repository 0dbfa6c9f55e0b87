// A convolution's sums for a block of target positions, from the bias to the output.

#if defined(GATHEROPS_SPARSE_CPU_BLOCK_SUMS_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef GATHEROPS_SPARSE_CPU_BLOCK_SUMS_INL_H
#undef GATHEROPS_SPARSE_CPU_BLOCK_SUMS_INL_H
#else
#define GATHEROPS_SPARSE_CPU_BLOCK_SUMS_INL_H
#endif

#include <algorithm>

#include "core/scratch.h"
#include "ops/sparse/conv/problem.h"
#include "simd/gather-inl.h"

HWY_BEFORE_NAMESPACE();
namespace gatherops::sparse::HWY_NAMESPACE {

using namespace simd::HWY_NAMESPACE;  // NOLINT(google-build-using-namespace)

class BlockSums {
 public:
  /// For blocks of up to `block` positions and `columns` columns.
  BlockSums(const Context& context, const ConvProblem& problem, Index block, Index columns)
      : problem_(problem),
        block_(block),
        stride_(round_up(columns, kLanes)),
        sums_(context, (block + 2) * stride_) {
    std::fill_n(bias(), 2 * stride_, 0.0F);
  }

  [[nodiscard]] float* data() const { return sums_.data(); }
  [[nodiscard]] Index stride() const { return stride_; }
  /// For sums that nobody wants.
  [[nodiscard]] float* spare_row() const { return bias() + stride_; }

  /// Returns the positions of a block.
  [[nodiscard]] Range start(Index block, Range columns) {
    columns_ = columns;
    if (problem_.bias) widen_rows(own_columns(*problem_.bias), 1, 0, bias(), 0);
    const Range positions = nth_range(block, block_, problem_.pairs.num_targets);
    for (Index row = 0; row < positions.size(); ++row)
      widen_row(bias(), stride_, &sums_[row * stride_]);
    return positions;
  }

  void write(Range positions) const {
    const Row* const rows = problem_.pairs.target_rows + positions.begin;
    if (problem_.residual || problem_.relu) finish(rows, positions.size());
    scatter_rows(sums_.data(), stride_, own_columns(problem_.targets), rows, positions.size());
  }

 private:
  [[nodiscard]] float* bias() const { return &sums_[block_ * stride_]; }

  template <class Byte>
  [[nodiscard]] BasicRows<Byte> own_columns(const BasicRows<Byte>& rows) const {
    return rows.column_range(columns_.begin, columns_.size());
  }

  /// Adds the residual and applies the ReLU, while the block's sums are still in cache.
  HWY_NOINLINE void finish(const Row* rows, Index count) const {
    const bool has_residual = problem_.residual.has_value();
    const Rows residual = problem_.residual ? own_columns(*problem_.residual) : Rows{};
    float* const staged = spare_row();
    for (Index i = 0; i < count; ++i) {
      if (has_residual) {
        if (i + kPicksAhead < count) prefetch_row(residual, rows[i + kPicksAhead]);
        widen_rows(residual.from_row(rows[i]), 1, 0, staged, 0);
      }
      float* const sums = &sums_[i * stride_];
      for (Index c = 0; c < stride_; c += kLanes) {
        Floats sum = load(sums + c);
        if (has_residual) sum = hn::Add(sum, load(staged + c));
        // A comparison, as a maximum would drop NaN.
        if (problem_.relu) sum = hn::IfThenZeroElse(hn::Lt(sum, hn::Zero(kFloats)), sum);
        store(sum, sums + c);
      }
    }
  }

  const ConvProblem& problem_;
  Index block_;
  Index stride_;
  Range columns_{};
  Scratch<float> sums_;  // A block, the bias and the spare row.
};

}  // namespace gatherops::sparse::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
