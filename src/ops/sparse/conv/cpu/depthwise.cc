// Depthwise convolution and its weight's gradient. A pair costs one multiply-add for each channel,
// so the time goes into fetching rows. A task owns a block of positions, whose rows the taps share.

#include "simd/dispatch.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "ops/sparse/conv/cpu/depthwise.cc"
#include <hwy/foreach_target.h>

#include <algorithm>
#include <array>
#include <span>

#include "core/config.h"
#include "core/workers.h"
#include "ops/sparse/conv/cpu/block_sums-inl.h"

HWY_BEFORE_NAMESPACE();
namespace gatherops::sparse::HWY_NAMESPACE {
namespace {

constexpr Index kDepthwiseBatch = 128;
constexpr int kDepthwiseVectors = 4;
constexpr Index kDepthwiseAhead = 12;

/// One side's rows for a batch of pairs.
class BatchRows {
 public:
  BatchRows(const Context& context, const Rows& rows, const Row* order, const Row* positions)
      : source_(context, rows, order, kDepthwiseBatch,
                rows.columns % kLanes == 0 ? RowForm::kFloat32 : RowForm::kWholeVectors),
        positions_(positions) {}

  /// The pointers go on past the batch, for prefetches.
  const float* const* of(Range batch) {
    source_.point_at(positions_ + batch.begin, batch.size(), pointers_.data());
    std::fill_n(&pointers_[batch.size()], kDepthwiseAhead, pointers_[0]);
    return pointers_.data();
  }

 private:
  RowPointers source_;
  const Row* positions_;
  std::array<const float*, kDepthwiseBatch + kDepthwiseAhead> pointers_{};
};

/// Calls `body(vectors as a constant, first column)` along a row of whole vectors.
template <class Body>
HWY_INLINE void for_each_run(Index stride, const Body& body) {
  for (Index column = 0; column < stride; column += kDepthwiseVectors * kLanes) {
    with_constant<kDepthwiseVectors>((stride - column) / kLanes,
                                     [&](auto count) HWY_ATTR { body(count, column); });
  }
}

/// `sums` and `weights` start at `column`, and `sums` at the position `first`.
template <int kVectors>
HWY_NOINLINE void add_weighted_rows(const float* const* from, Index column, const float* weights,
                                    std::span<const Row> targets, Index first, float* sums,
                                    Index stride) {
  std::array<Floats, kVectors> weight;
  HWY_UNROLL(4)
  for (int v = 0; v < kVectors; ++v) weight[v] = load(weights + v * kLanes);
  for (const Row target : targets) {
    prefetch_bytes(from[kDepthwiseAhead] + column, kVectors * kLanes * sizeof(float));
    const float* const row = *from++ + column;
    float* const to = sums + (target - first) * stride;
    HWY_UNROLL(4)
    for (int v = 0; v < kVectors; ++v)
      store(hn::MulAdd(load(row + v * kLanes), weight[v], load(to + v * kLanes)), to + v * kLanes);
  }
}

template <int kVectors>
HWY_NOINLINE void add_row_products(const float* const* a, const float* const* b, Index count,
                                   Index column, float* to) {
  std::array<Floats, kVectors> sums;
  HWY_UNROLL(4)
  for (Floats& sum : sums) sum = hn::Zero(kFloats);
  for (Index i = 0; i < count; ++i) {
    prefetch_bytes(a[i + kDepthwiseAhead] + column, kVectors * kLanes * sizeof(float));
    prefetch_bytes(b[i + kDepthwiseAhead] + column, kVectors * kLanes * sizeof(float));
    HWY_UNROLL(4)
    for (int v = 0; v < kVectors; ++v)
      sums[v] =
          hn::MulAdd(load(a[i] + column + v * kLanes), load(b[i] + column + v * kLanes), sums[v]);
  }
  HWY_UNROLL(4)
  for (int v = 0; v < kVectors; ++v)
    store(hn::Add(load(to + column + v * kLanes), sums[v]), to + column + v * kLanes);
}

class DepthwiseWorker {
 public:
  DepthwiseWorker(const Context& context, const ConvProblem& problem, const Scratch<float>& weights,
                  Index block)
      : pairs_(problem.pairs),
        weights_(weights),
        columns_(problem.targets.columns),
        sums_(context, problem, block, columns_),
        sources_(context, problem.sources, pairs_.source_rows, pairs_.sources) {}

  void run(Index task) {
    const Range positions = sums_.start(task, {0, columns_});
    const Index stride = sums_.stride();
    for (Index tap = 0; tap < pairs_.taps; ++tap) {
      for (const Range batch : Parts(pairs_.find(tap, positions), kDepthwiseBatch)) {
        const float* const* const from = sources_.of(batch);
        for_each_run(stride, [&](auto vectors, Index column) HWY_ATTR {
          add_weighted_rows<vectors()>(from, column, &weights_[tap * stride + column],
                                       {pairs_.targets + batch.begin, pairs_.targets + batch.end},
                                       positions.begin, sums_.data() + column, stride);
        });
      }
    }
    sums_.write(positions);
  }

 private:
  const Pairs& pairs_;
  const Scratch<float>& weights_;
  Index columns_;
  BlockSums sums_;
  BatchRows sources_;
};

class DepthwiseGradientWorker {
 public:
  /// `partials` is [blocks, taps, padded C].
  DepthwiseGradientWorker(const Context& context, const WeightGradientProblem& problem,
                          const Scratch<float>& partials, Index block)
      : pairs_(problem.pairs),
        partials_(partials),
        block_(block),
        stride_(round_up(problem.features.columns, kLanes)),
        features_(context, problem.features, pairs_.source_rows, pairs_.sources),
        incoming_(context, problem.grad_output, pairs_.target_rows, pairs_.targets) {}

  void run(Index task) {
    const Range positions = nth_range(task, block_, pairs_.num_targets);
    for (Index tap = 0; tap < pairs_.taps; ++tap) {
      float* const sums = &partials_[(task * pairs_.taps + tap) * stride_];
      std::fill_n(sums, stride_, 0.0F);
      for (const Range batch : Parts(pairs_.find(tap, positions), kDepthwiseBatch)) {
        const float* const* const features = features_.of(batch);
        const float* const* const incoming = incoming_.of(batch);
        for_each_run(stride_, [&](auto vectors, Index column) HWY_ATTR {
          add_row_products<vectors()>(features, incoming, batch.size(), column, sums);
        });
      }
    }
  }

 private:
  const Pairs& pairs_;
  const Scratch<float>& partials_;
  Index block_;
  Index stride_;
  BatchRows features_;
  BatchRows incoming_;
};

void depthwise(const Context& context, const ConvProblem& problem, const Config& config) {
  const Index stride = round_up(problem.targets.columns, kLanes);
  const TokenRows taps(problem.weight);
  const Scratch<float> weights(context, problem.pairs.taps * stride);
  for (Index tap = 0; tap < problem.pairs.taps; ++tap)
    widen_rows(taps.token(tap), 1, 0, &weights[tap * stride], 0);
  const Index block = config["block_rows"];
  run_workers<DepthwiseWorker>(context, static_cast<int>(config["threads"]),
                               ceil_div(problem.pairs.num_targets, block), problem, weights, block);
}

void depthwise_gradient(const Context& context, const WeightGradientProblem& problem,
                        const Config& config) {
  const Index stride = round_up(problem.features.columns, kLanes);
  const Index taps = problem.pairs.taps;
  const Index block = config["block_rows"];
  const Index blocks = ceil_div(problem.pairs.num_targets, block);
  const auto threads = static_cast<int>(config["threads"]);
  const Scratch<float> partials(context, blocks * taps * stride);
  run_workers<DepthwiseGradientWorker>(context, threads, blocks, problem, partials, block);
  parallel_for(context, threads, taps, [&](int, Index tap) HWY_ATTR {
    add_up(&partials[tap * stride], blocks, taps * stride, stride);
    narrow_rows(&partials[tap * stride], 0, problem.gradient.token(tap), 1, 0);
  });
}

}  // namespace
}  // namespace gatherops::sparse::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace gatherops::sparse {

void depthwise_simd(const Context& context, const ConvProblem& problem, const Config& config) {
  GATHEROPS_DISPATCH(context.cpu_backend, depthwise)(context, problem, config);
}

void depthwise_gradient_simd(const Context& context, const WeightGradientProblem& problem,
                             const Config& config) {
  GATHEROPS_DISPATCH(context.cpu_backend, depthwise_gradient)(context, problem, config);
}

}  // namespace gatherops::sparse
#endif
