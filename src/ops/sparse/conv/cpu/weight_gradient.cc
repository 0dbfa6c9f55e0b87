// The gradients of the weight and the bias. Both sum over all rows, so they are cut into blocks
// whose size depends on the shapes alone, and the blocks' sums are added in order.

#include "simd/dispatch.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "ops/sparse/conv/cpu/weight_gradient.cc"
#include <hwy/foreach_target.h>

#include <algorithm>
#include <array>
#include <vector>

#include "core/config.h"
#include "core/scratch.h"
#include "core/workers.h"
#include "ops/sparse/conv/problem.h"
#include "simd/gather-inl.h"
#include "simd/gemm-inl.h"

HWY_BEFORE_NAMESPACE();
namespace gatherops::sparse::HWY_NAMESPACE {
namespace {

using namespace simd::HWY_NAMESPACE;  // NOLINT(google-build-using-namespace)

/// A rectangle of one tap's sums over one block. Cutting it from the whole changes no sum.
struct Task {
  Index tap;
  Index block;
  Range pairs;
  Range rows;     ///< Of Cin.
  Range columns;  ///< Of Cout, from the start of a panel.
  Index cost;
};

/// Each tap's sums over each block, as panels of [Cin, kPanelWidth].
struct Partials {
  Partials(const Context& context, const WeightGradientProblem& problem, Index block_rows)
      : size(problem.features.columns * round_up(problem.grad_output.columns, kPanelWidth)),
        block(block_rows),
        blocks(ceil_div(problem.pairs.num_targets, block)),
        floats(context, wanted() ? problem.pairs.taps * blocks * size : 0) {}

  /// With one block, a task writes its sums straight to the gradient.
  [[nodiscard]] bool wanted() const { return blocks > 1; }
  [[nodiscard]] float* of(Index tap, Index index) const {
    return &floats[(tap * blocks + index) * size];
  }

  Index size;
  Index block;
  Index blocks;
  Scratch<float> floats;
};

/// A heavy tap is cut into rectangles that are nearly square, as those gather the least.
std::vector<Task> list_tasks(const WeightGradientProblem& problem, const Partials& partials,
                             int threads) {
  const Pairs& pairs = problem.pairs;
  const Index rows = problem.features.columns;
  const Index columns = problem.grad_output.columns;
  // Smaller sums stay in the cache, and smaller tasks would not repay their gathers.
  constexpr Index kMostSums = 65536;
  const double all = static_cast<double>(pairs.count) * static_cast<double>(rows * columns);
  const double most_cost =
      threads > 2 ? std::max<double>(all / (1.3 * threads), static_cast<double>(task_size(1 << 20)))
                  : all;
  const Index least_side = task_size(32);
  std::vector<Task> tasks;
  for (Index block = 0; block < partials.blocks; ++block) {
    for (Index tap = 0; tap < pairs.taps; ++tap) {
      const Range found = pairs.find(tap, nth_range(block, partials.block, pairs.num_targets));
      Index height = rows;
      Index width = columns;
      while (height * width > kMostSums ||
             static_cast<double>(found.size()) * static_cast<double>(height * width) > most_cost) {
        const bool is_wide = width > std::max(least_side, kPanelWidth);
        if (is_wide && (width >= height || height <= least_side)) {
          width = round_up(ceil_div(width, 2), kPanelWidth);
        } else if (height > least_side) {
          height = round_up(ceil_div(height, 2), 4);
        } else {
          break;
        }
      }
      for (const Range own_rows : Parts({0, rows}, height)) {
        for (const Range own_columns : Parts({0, columns}, width)) {
          tasks.push_back({tap, block, found, own_rows, own_columns,
                           (found.size() + 32) * own_rows.size() * own_columns.size()});
        }
      }
    }
  }
  // Plenty of tasks even out by themselves, and in this order neighbours share their rows.
  if (std::ssize(tasks) > Index{16} * threads) return tasks;
  return deal_heaviest_first(std::move(tasks), threads);
}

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
        all(from),
        picks(positions) {
    rows.fill(reinterpret_cast<const float*>(from.data));  // Prefetches read past the last pair.
  }

  void select(Range wanted) {
    source.select_columns(all, wanted);
    columns = wanted.size();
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
  const Rows& all;
  const Row* picks;
  Index columns = 0;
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

/// Writes panels that lie `panel_floats` apart.
void write_panels(const float* sums, Index panel_floats, Index rows, const MutableRows& to) {
  for (const Range panel : Parts({0, to.columns}, kPanelWidth)) {
    narrow_rows(sums, kPanelWidth, to.column_range(panel.begin, panel.size()), rows, rows);
    sums += panel_floats;
  }
}

class Worker {
 public:
  Worker(const Context& context, const WeightGradientProblem& problem, const Partials& partials,
         const std::vector<Task>& tasks, Index most_sums)
      : problem_(problem),
        pairs_(problem.pairs),
        partials_(partials),
        tasks_(tasks),
        own_sums_(context, partials.wanted() ? 0 : most_sums),
        features_(context, problem.features, pairs_.source_rows, pairs_.sources,
                  problem.features.columns > kWidestInPlace),
        // Tiles read these rows in whole vectors.
        incoming_(context, problem.grad_output, pairs_.target_rows, pairs_.targets,
                  problem.features.columns > kWidestInPlace ||
                      problem.grad_output.columns % kLanes != 0) {}

  void run(Index index) {
    const Task& task = tasks_[index];
    const Index rows = task.rows.size();
    const Index all_rows = problem_.features.columns;
    features_.select(task.rows);
    incoming_.select(task.columns);
    const Index panel_floats = (partials_.wanted() ? all_rows : rows) * kPanelWidth;
    float* const sums = partials_.wanted()
                            ? partials_.of(task.tap, task.block) + task.columns.begin * all_rows +
                                  task.rows.begin * kPanelWidth
                            : own_sums_.data();
    for (Index panel = 0; panel < ceil_div(task.columns.size(), kPanelWidth); ++panel)
      std::fill_n(sums + panel * panel_floats, rows * kPanelWidth, 0.0F);
    add_products(task.pairs, sums, panel_floats);
    if (partials_.wanted()) return;
    write_panels(sums, panel_floats, rows,
                 problem_.gradient.token(task.tap)
                     .from_row(task.rows.begin)
                     .column_range(task.columns.begin, task.columns.size()));
  }

 private:
  void add_products(Range found, float* sums, Index panel_floats) {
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
              add_panel<vectors()>(batch, column, sums + column / kPanelWidth * panel_floats);
            });
      }
    }
  }

  const WeightGradientProblem& problem_;
  const Pairs& pairs_;
  const Partials& partials_;
  const std::vector<Task>& tasks_;
  Scratch<float> own_sums_;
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
  const std::vector<Task> tasks = list_tasks(problem, partials, threads);
  Index most_sums = 0;
  for (const Task& task : tasks)
    most_sums = std::max(most_sums, task.rows.size() * round_up(task.columns.size(), kPanelWidth));
  run_workers<Worker>(context, threads, std::ssize(tasks), problem, partials, tasks, most_sums);
  if (!partials.wanted()) return;

  const Index panels = ceil_div(columns, kPanelWidth);
  const int adders =
      useful_threads(context, 4.0 * static_cast<double>(taps * partials.blocks * partials.size));
  parallel_for(context, adders, taps * panels, [&](int, Index task) HWY_ATTR {
    const Range panel = nth_range(task % panels, kPanelWidth, columns);
    float* const sums = partials.of(task / panels, 0) + panel.begin * rows;
    add_up(sums, partials.blocks, partials.size, rows * kPanelWidth);
    write_panels(sums, 0, rows,
                 problem.gradient.token(task / panels).column_range(panel.begin, panel.size()));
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
