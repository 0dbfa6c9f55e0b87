// A task owns some columns of a block of target positions, and keeps their sums in cache. For each
// tap, a register tile reads the source rows through pointers and multiplies them by packed
// weights: there is no gather buffer, no atomic and no work on an absent neighbour. Every element
// is summed by tap and then by channel, whichever block and tile it falls in.

#include "simd/dispatch.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "ops/sparse/conv/cpu/conv.cc"
#include <hwy/foreach_target.h>

#include <algorithm>
#include <array>
#include <utility>

#include "core/config.h"
#include "core/scratch.h"
#include "core/workers.h"
#include "ops/sparse/conv/cpu/block_sums-inl.h"
#include "ops/sparse/conv/cpu/weights-inl.h"
#include "ops/sparse/conv/problem.h"
#include "simd/gather-inl.h"
#include "simd/gemm-inl.h"

HWY_BEFORE_NAMESPACE();
namespace gatherops::sparse::HWY_NAMESPACE {
namespace {

using namespace simd::HWY_NAMESPACE;  // NOLINT(google-build-using-namespace)

constexpr int kTallTile = 8;
constexpr int kShortTile = 4;
constexpr Index kBatchPairs = 240;  // A multiple of every tile's height.
constexpr Index kPairsAhead = 36;
constexpr Index kQueuedPairs = 8 * kBatchPairs;

/// Pairs of one tap. Its last tile is filled up with pairs that add to a spare row.
struct Batch {
  const float* const* from;
  float* const* to;
  Index count;
  Index tap;
};

/// One panel of a batch's products.
struct Pass {
  const float* weights;
  Index depth;
  Index column;
  /// Rows are scattered, so each pass also prefetches a part of the rows that come later.
  const float* const* ahead;
  Range floats_ahead;
};

template <int kRows, int kVectors, bool kPacked>
HWY_INLINE void add_tile(const Batch& batch, const Pass& pass, Index first) {
  for (Index at = pass.floats_ahead.begin; at < pass.floats_ahead.end; at += kLineFloats) {
    HWY_UNROLL(8)
    for (int row = 0; row < kRows; ++row) __builtin_prefetch(pass.ahead[first + row] + at);
  }
  std::array<const float*, kRows> from;
  HWY_UNROLL(8)
  for (int row = 0; row < kRows; ++row) from[row] = batch.from[first + row];
  Tile<kRows, kVectors, kPacked> tile;
  const float* weights = pass.weights;
  const Index depth = pass.depth;
  HWY_UNROLL(2)
  for (Index k = 0; k < depth; ++k, weights += kVectors * kLanes) {
    tile.add_outer_product(
        [&](int row) {
          float element = 0;
          hwy::CopyBytes<sizeof(float)>(from[row] + k, &element);
          return element;
        },
        weights);
  }
  const Index column = pass.column;
  float* const* const to = batch.to + first;
  tile.for_each_row([&](int row, const auto& sums) HWY_ATTR { add_to(to[row] + column, sums); });
}

template <int kVectors, bool kPacked>
HWY_NOINLINE void add_panel(const Batch& batch, const Pass& pass) {
  // A narrow panel needs more rows to hide the latency of a multiply-add.
  constexpr int kRows = kVectors == kPanelVectors ? kTileRows : kTallTile;
  Index first = 0;
  for (; first + kShortTile < batch.count; first += kRows) {
    add_tile<kRows, kVectors, kPacked>(batch, pass, first);
  }
  if (first < batch.count) add_tile<kShortTile, kVectors, kPacked>(batch, pass, first);
}

struct Plan {
  Plan(const ConvProblem& problem, const Config& config)
      : block(config["block_rows"]),
        blocks(ceil_div(problem.pairs.num_targets, block)),
        width(std::min(round_up(config["block_columns"], kPanelWidth), problem.targets.columns)),
        strips(ceil_div(problem.targets.columns, width)) {}

  /// With one block each weight serves one task, which packs it just before, in its cache.
  [[nodiscard]] bool shares_weights() const { return blocks > 1; }

  Index block;
  Index blocks;
  Index width;
  Index strips;  ///< Of columns.
};

class Worker {
 public:
  Worker(const Context& context, const ConvProblem& problem, const Plan& plan,
         const WeightPacker& packer, const SharedWeights& shared, bool packed)
      : problem_(problem),
        plan_(plan),
        packer_(packer),
        shared_(shared),
        packed_(packed),
        sources_(context, problem.sources, problem.pairs.source_rows, kBatchPairs,
                 packed ? RowForm::kPacked : RowForm::kFloat32),
        sums_(context, problem, plan.block, plan.width),
        own_weights_(context,
                     plan.shares_weights() ? 0 : (sums_.stride() + kLanes) * packer.depth()),
        // Prefetches read past the queue.
        from_(context, kQueuedPairs + 2 * kBatchPairs, sums_.data()),
        to_(context, kQueuedPairs) {}

  void run(Index task) {
    const Pairs& pairs = problem_.pairs;
    columns_ = nth_range(task % plan_.strips, plan_.width, problem_.targets.columns);
    own_tap_ = -1;
    const Range positions = sums_.start(task / plan_.strips, columns_);
    for (Index tap = 0; tap < pairs.taps; ++tap) {
      for (const Range batch : Parts(pairs.find(tap, positions), kBatchPairs)) {
        enqueue(tap, batch, positions.begin);
        const bool full =
            queued_pairs_ + kBatchPairs + kTallTile > kQueuedPairs || queued_ == batches_.size();
        if (full || !sources_.in_place()) flush();
      }
    }
    flush();
    sums_.write(positions);
  }

 private:
  /// Batches wait in a queue so that each can prefetch the rows of the next.
  void enqueue(Index tap, Range range, Index first_position) {
    const Index count = range.size();
    const float** const from = &from_[queued_pairs_];
    float** const to = &to_[queued_pairs_];
    sources_.point_at(problem_.pairs.sources + range.begin, count, from);
    const Row* const targets = problem_.pairs.targets + range.begin;
    float* const sums = sums_.data();
    const Index stride = sums_.stride();
    for (Index i = 0; i < count; ++i) to[i] = sums + (targets[i] - first_position) * stride;
    std::fill_n(from + count, kShortTile, from[0]);
    std::fill_n(to + count, kShortTile, sums_.spare_row());
    batches_[queued_++] = {.from = from, .to = to, .count = count, .tap = tap};
    queued_pairs_ += count + kShortTile;
  }

  const float* weights_of(Index tap) {
    if (plan_.shares_weights()) return shared_.panel(tap, columns_.begin);
    if (std::exchange(own_tap_, tap) != tap)
      packer_.pack(tap, columns_, own_weights_.data(),
                   &own_weights_[sums_.stride() * packer_.depth()]);
    return own_weights_.data();
  }

  void flush() {
    const Index width = round_up(columns_.size(), kLanes);
    const Index depth = ceil_div(problem_.sources.columns, packed_ ? 2 : 1);
    const Index share = round_up(ceil_div(depth, ceil_div(width, kPanelWidth)), kLineFloats);
    for (const Batch& batch : std::span(batches_).first(queued_)) {
      const float* const weights = weights_of(batch.tap);
      for (Index column = 0; column < width; column += kPanelWidth) {
        const Pass pass{.weights = weights + column * packer_.depth(),
                        .depth = depth,
                        .column = column,
                        .ahead = batch.from + (width > kPanelWidth ? batch.count : kPairsAhead),
                        .floats_ahead = nth_range(column / kPanelWidth, share, depth)};
        with_constant<kPanelVectors>((width - column) / kLanes, [&](auto vectors) HWY_ATTR {
          (packed_ ? add_panel<vectors(), true> : add_panel<vectors(), false>)(batch, pass);
        });
      }
    }
    queued_ = 0;
    queued_pairs_ = 0;
  }

  const ConvProblem& problem_;
  const Plan& plan_;
  const WeightPacker& packer_;
  const SharedWeights& shared_;
  bool packed_;  // Whether the products are bfloat16 dot products.
  RowPointers sources_;
  BlockSums sums_;
  Scratch<float> own_weights_;  // One tap, and the packer's staging.
  Index own_tap_ = -1;
  Range columns_{};
  Scratch<const float*> from_;
  Scratch<float*> to_;
  std::array<Batch, 32> batches_{};
  std::size_t queued_ = 0;
  Index queued_pairs_ = 0;
};

void run(const Context& context, const ConvProblem& problem, const Config& config, bool packed) {
  const Plan plan(problem, config);
  const WeightPacker packer(problem.weight, packed);
  const SharedWeights shared(context, packer, plan.shares_weights() ? problem.pairs.taps : 0,
                             problem.targets.columns);
  run_workers<Worker>(context, static_cast<int>(config["threads"]), plan.blocks * plan.strips,
                      problem, plan, packer, shared, packed);
}

}  // namespace
}  // namespace gatherops::sparse::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace gatherops::sparse {

void conv_simd(const Context& context, const ConvProblem& problem, const Config& config) {
  GATHEROPS_DISPATCH(context.cpu_backend, run)(context, problem, config, false);
}

void conv_bf16(const Context& context, const ConvProblem& problem, const Config& config) {
  GATHEROPS_DISPATCH(context.cpu_backend, run)(context, problem, config, true);
}

}  // namespace gatherops::sparse
#endif
