// The gradients of the weight and the bias. Both sum over all rows, so they are cut into blocks
// whose size depends on the shapes alone, and the blocks' sums are added in order.

#include "simd/dispatch.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "ops/sparse/conv/cpu/weight_gradient.cc"
#include <hwy/foreach_target.h>

#include <algorithm>
#include <array>

#include "core/config.h"
#include "core/parallel.h"
#include "core/scratch.h"
#include "ops/sparse/conv/problem.h"
#include "simd/gather-inl.h"
#include "simd/gemm-inl.h"

HWY_BEFORE_NAMESPACE();
namespace gatherops::sparse::HWY_NAMESPACE {
namespace {

using namespace simd::HWY_NAMESPACE;  // NOLINT(google-build-using-namespace)

/// One tap's sums over one block, as panels of [Cin, kPanelWidth].
struct Partials {
  Partials(const Context& context, const WeightGradientProblem& problem, Index block_rows)
      : size(problem.features.columns * round_up(problem.grad_output.columns, kPanelWidth)),
        block(block_rows),
        blocks(ceil_div(problem.pairs.num_targets, block)),
        floats(context, problem.pairs.taps * blocks * size) {}

  [[nodiscard]] float* of(Index tap, Index index) const {
    return &floats[(tap * blocks + index) * size];
  }

  Index size;
  Index block;
  Index blocks;
  Scratch<float> floats;
};

constexpr Index kBatchPairs = 64;
/// Tiles go down the columns of a batch. Wider rows than this crowd into a few cache sets where
/// they lie, and give each copy enough work to repay it.
constexpr Index kWidestInPlace = 32;

/// One side's rows: those of a batch of pairs, and behind them those of the next batch.
struct Operand {
  Operand(const Context& context, const Rows& from, const Row* order, const Row* positions,
          bool copy)
      : source(context, from, order, kBatchPairs,
               copy ? RowForm::kWholeVectors : RowForm::kFloat32),
        picks(positions),
        columns(from.columns) {
    rows.fill(reinterpret_cast<const float*>(from.data));  // Prefetches read past the last pair.
  }

  /// Moves on to the batch that begins at `first`, among `pairs`.
  void advance(Index first, Range pairs) {
    const Index wanted = std::min((source.in_place() ? 2 : 1) * kBatchPairs, pairs.end - first);
    const Index known =
        source.in_place() && first > pairs.begin ? std::min(kBatchPairs, wanted) : 0;
    std::copy_n(&rows[kBatchPairs], known, rows.begin());
    source.point_at(picks + first + known, wanted - known, &rows[known]);
  }

  RowPointers source;
  const Row* picks;
  Index columns;
  std::array<const float*, 2 * kBatchPairs> rows{};
};

struct Batch {
  const Operand& features;
  const Operand& incoming;
  Index pairs;
  /// Each tile prefetches one cache line of each of the next batch's rows, until none is left.
  Index lines_left;
};

template <int kRows, int kVectors>
HWY_INLINE void add_tile(Batch& batch, Index first_row, Index column, float* sums) {
  const auto& features = batch.features.rows;
  const auto& incoming = batch.incoming.rows;
  const Index pairs = batch.pairs;
  Tile<kRows, kVectors> tile;
  const auto add_pair = [&](Index i) HWY_ATTR {
    const float* const x = features[i] + first_row;
    tile.add_outer_product([&](int row) { return x[row]; }, incoming[i] + column);
  };
  if (batch.lines_left > 0) {
    const Index line = --batch.lines_left;
    const Operand& operand = line % 2 == 0 ? batch.features : batch.incoming;
    const Index at = std::min(line / 2 * kLineFloats, operand.columns - 1);
    for (Index i = 0; i < pairs; ++i) {
      __builtin_prefetch(operand.rows[kBatchPairs + i] + at);
      add_pair(i);
    }
  } else {
    for (Index i = 0; i < pairs; ++i) add_pair(i);
  }
  tile.for_each_row([&](int row, const auto& vectors)
                        HWY_ATTR { add_to(sums + (first_row + row) * kPanelWidth, vectors); });
}

template <int kVectors>
HWY_NOINLINE void add_panel(Batch& batch, Index column, float* sums) {
  const Index rows = batch.features.columns;
  Index row = 0;
  // Eight rows go as two tiles of four, since a tile of two would wait on its own sums.
  for (; row + kTileRows <= rows && rows - row != 8; row += kTileRows) {
    add_tile<kTileRows, kVectors>(batch, row, column, sums);
  }
  for (; row + 4 <= rows; row += 4) add_tile<4, kVectors>(batch, row, column, sums);
  for (; row < rows; ++row) add_tile<1, kVectors>(batch, row, column, sums);
}

class Worker {
 public:
  Worker(const Context& context, const WeightGradientProblem& problem, const Partials& partials)
      : pairs_(problem.pairs),
        partials_(partials),
        features_(context, problem.features, pairs_.source_rows, pairs_.sources,
                  problem.features.columns > kWidestInPlace),
        // Tiles read these rows in whole vectors.
        incoming_(context, problem.grad_output, pairs_.target_rows, pairs_.targets,
                  problem.features.columns > kWidestInPlace ||
                      problem.grad_output.columns % kLanes != 0) {}

  void run(Index task) {
    const Index tap = task % pairs_.taps;
    const Index index = task / pairs_.taps;
    float* const sums = partials_.of(tap, index);
    std::fill_n(sums, partials_.size, 0.0F);
    const Range found = pairs_.find(tap, nth_range(index, partials_.block, pairs_.num_targets));
    const bool in_place = features_.source.in_place() && incoming_.source.in_place();
    const Index lines = 2 * ceil_div(std::max(features_.columns, incoming_.columns), kLineFloats);
    for (Index first = found.begin; first < found.end; first += kBatchPairs) {
      features_.advance(first, found);
      incoming_.advance(first, found);
      const Index left = found.end - first;
      Batch batch{.features = features_,
                  .incoming = incoming_,
                  .pairs = std::min(kBatchPairs, left),
                  .lines_left = in_place && left > kBatchPairs ? lines : 0};
      for (Index column = 0; column < incoming_.columns; column += kPanelWidth) {
        with_constant<kPanelVectors>(
            ceil_div(incoming_.columns - column, kLanes), [&](auto vectors) HWY_ATTR {
              add_panel<vectors()>(batch, column, sums + column * features_.columns);
            });
      }
    }
  }

 private:
  const Pairs& pairs_;
  const Partials& partials_;
  Operand features_;
  Operand incoming_;
};

void weight_gradient(const Context& context, const WeightGradientProblem& problem,
                     const Config& config) {
  const Index taps = problem.pairs.taps;
  const Index rows = problem.features.columns;
  const Index columns = problem.grad_output.columns;
  const Partials partials(context, problem, config["block_rows"]);
  const auto threads = static_cast<int>(config["threads"]);
  run_workers<Worker>(context, threads, taps * partials.blocks, context, problem, partials);
  parallel_for(context, threads, taps, [&](int, Index tap) HWY_ATTR {
    float* const sums = partials.of(tap, 0);
    add_up(sums, partials.blocks, partials.size, partials.size);
    for (const auto [column, end] : Parts({0, columns}, kPanelWidth)) {
      narrow_rows(sums + column * rows, kPanelWidth,
                  problem.gradient.token(tap).column_range(column, end - column), rows, 0);
    }
  });
}

/// In double, which costs nothing beside reading the rows: these sums cancel more than any other.
void bias_gradient(const Context& context, const BiasGradientProblem& problem) {
  constexpr Index kBlock = 128;
  const Index stride = round_up(problem.gradient.columns, kLanes);
  const Index blocks = ceil_div(problem.rows, kBlock);
  const int threads = useful_threads(context, static_cast<double>(problem.rows * stride));
  const Scratch<double> sums(context, blocks * stride, 0.0);
  const Scratch<float> staged(context, threads * kBlock * stride);
  const auto add_rows = [stride](const auto* rows, Index count, double* to) HWY_ATTR {
    for (Index row = 0; row < count; ++row, rows += stride) {
      for (Index column = 0; column < stride; ++column) to[column] += rows[column];
    }
  };
  parallel_ranges(context, threads, problem.rows, kBlock, [&](int worker, Range range) HWY_ATTR {
    float* const rows = &staged[worker * kBlock * stride];
    widen_rows(problem.grad_output.from_row(range.begin), range.size(), 0, rows, stride);
    add_rows(rows, range.size(), &sums[range.begin / kBlock * stride]);
  });
  add_rows(sums.data() + stride, blocks - 1, sums.data());
  std::copy_n(sums.data(), stride, staged.data());
  narrow_rows(staged.data(), 0, problem.gradient, 1, 0);
}

}  // namespace
}  // namespace gatherops::sparse::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace gatherops::sparse {

void weight_gradient_simd(const Context& context, const WeightGradientProblem& problem,
                          const Config& config) {
  GATHEROPS_DISPATCH(context.cpu_backend, weight_gradient)(context, problem, config);
}

void bias_gradient_simd(const Context& context, const BiasGradientProblem& problem,
                        const Config& /*config*/) {
  GATHEROPS_DISPATCH(context.cpu_backend, bias_gradient)(context, problem);
}

}  // namespace gatherops::sparse
#endif
