// An implicit GEMM. A block owns a tile of target positions and of columns. For each tap that has a
// pair in the tile, it gathers the source rows straight into shared memory, with zeros for absent
// ones. Nothing is scattered, so there are no atomics on floats.

#include "core/new_tensor.h"
#include "cuda/for_each.h"
#include "ops/sparse/conv/cuda/choose.h"
#include "ops/sparse/conv/cuda/product.h"

namespace gatherops::sparse {
namespace {

constexpr int kRows = 32 * kThreads / kWarp;
constexpr int kTapsAtOnce = 27;

struct Arguments {
  Pairs pairs;
  Gathered sources;
  const void* weight;  ///< [taps, panels, depth, a panel's columns], padded with zeros.
  View<1> bias;
  View<2> targets;
  Index columns;
  int depth;
  int panels;
  bool aligned_targets;
  View<2> residual;
  bool relu;
};

template <class T, int kColumns>
struct Shared {
  std::array<SharedTile<T, kRows, kDepth<T>>, kStages> sources;
  std::array<SharedTile<T, kDepth<T>, kColumns>, kStages> weights;
  std::array<std::array<Row, kRows>, kTapsAtOnce> rows;
  std::array<std::array<Index, 2>, kTapsAtOnce> ranges;
  unsigned flags;
};

// A target can have several sources through one tap. Round r takes the r-th of each.
constexpr unsigned kAnotherRound = 1U << kTapsAtOnce;

/// Fills in the rows of one round. Returns a bit for each tap that has any, and kAnotherRound.
template <class Shared>
GATHEROPS_DEVICE unsigned list_rows(const Pairs& pairs, Index first_position, int taps, Index round,
                                    Shared& shared) {
  for (int tap = 0; tap < taps; ++tap) shared.rows[tap][thread_index()] = kNoRow;
  if (thread_index() == 0) shared.flags = 0;
  sync_block();
  // Four lanes to a tap keep many chains of loads in flight.
  unsigned flags = 0;
  if (const int tap = thread_index() / 4; tap < taps) {
    const auto [begin, end] = shared.ranges[tap];
    constexpr int kAtOnce = 8;
    for (Index first = begin + round + thread_index() % 4; first < end;
         first += Index{4} * kAtOnce) {
      std::array<Index, kAtOnce> places;
      std::array<Row, kAtOnce> rows;
      GATHEROPS_UNROLL
      for (int i = 0; i < kAtOnce; ++i) {
        const Index pair = std::min(first + Index{4} * i, end - 1);
        const Row target = pairs.targets[pair];
        const bool reaches_round = pairs.targets[pair - round] == target;
        const bool passes_round = pair - round > begin && pairs.targets[pair - round - 1] == target;
        if (passes_round) flags |= kAnotherRound;
        places[i] = reaches_round && !passes_round && first + Index{4} * i < end
                        ? target - first_position
                        : -1;
        rows[i] = source_row_of(pairs, pair);
      }
      GATHEROPS_UNROLL
      for (int i = 0; i < kAtOnce; ++i) {
        if (places[i] < 0 || places[i] >= kRows) continue;
        shared.rows[tap][places[i]] = rows[i];
        flags |= 1U << tap;
      }
    }
  }
  if (flags != 0) atomic_or(&shared.flags, flags);
  sync_block();
  return shared.flags;
}

template <class T, int kColumns>
GATHEROPS_DEVICE void add_taps(const Arguments& a, Index first_tap, unsigned taps,
                               Shared<T, kColumns>& shared, WarpSums<T, kColumns>& sums) {
  int steps = 0;
  for (unsigned left = taps; left != 0; left &= left - 1) steps += a.depth / kDepth<T>;
  const int panel = block_index() % a.panels;
  const auto load = [&, taps, k = 0](int stage) mutable {
    const int tap = lowest_bit(taps);
    auto& sources = shared.sources[stage];
    sources.template for_each_pack<kThreads>([&](int row, int pack) {
      a.sources.load<T>(sources.pack_at(row, pack), shared.rows[tap][row], k + pack * kPack<T>);
    });
    const T* const from = static_cast<const T*>(a.weight) +
                          (((first_tap + tap) * a.panels + panel) * a.depth + k) * kColumns;
    auto& weights = shared.weights[stage];
    weights.template for_each_pack<kThreads>([&](int row, int pack) {
      start_copy(weights.pack_at(row, pack), from + (row * kColumns + pack * kPack<T>), true);
    });
    k += kDepth<T>;
    if (k == a.depth) {
      k = 0;
      taps &= taps - 1;
    }
  };
  run_pipeline(steps, load, [&](int stage) {
    add_step<T, kColumns, false>(sums, shared.sources[stage], 32 * warp_index(),
                                 shared.weights[stage], 0);
  });
}

template <class T, int kColumns>
__global__ void __launch_bounds__(kThreads, 1) conv_kernel(const __grid_constant__ Arguments a) {
  static_assert(kRows == kThreads && 4 * kTapsAtOnce <= kThreads);
  auto& shared = *reinterpret_cast<Shared<T, kColumns>*>(shared_memory());
  const Index first_position = Index{block_index() / a.panels} * kRows;
  WarpSums<T, kColumns> sums{};
  for (Index first_tap = 0; first_tap < a.pairs.taps; first_tap += kTapsAtOnce) {
    const int taps = a.pairs.taps - first_tap < kTapsAtOnce
                         ? static_cast<int>(a.pairs.taps - first_tap)
                         : kTapsAtOnce;
    if (const int tap = thread_index() / 2; tap < taps) {
      const int side = thread_index() % 2;
      shared.ranges[tap][side] =
          first_pair_from(a.pairs, first_tap + tap, first_position + Index{side} * kRows);
    }
    unsigned flags = kAnotherRound;
    for (Index round = 0; (flags & kAnotherRound) != 0; ++round) {
      flags = list_rows(a.pairs, first_position, taps, round, shared);
      add_taps(a, first_tap, flags & ~kAnotherRound, shared, sums);
    }
  }

  shared.rows[0][thread_index()] = target_row_at(a.pairs, first_position + thread_index());
  sync_warp();
  for_each_two(sums, [&](int tile_row, int tile_column, Sum<T> first, Sum<T> second) {
    const Row row = shared.rows[0][32 * warp_index() + tile_row];
    const Index column = Index{block_index() % a.panels} * kColumns + tile_column;
    if (row == kNoRow || column >= a.columns) return;
    const bool has_second = column + 1 < a.columns;
    if (a.bias.present()) {
      first += widen(*a.bias.at<T>(column));
      if (has_second) second += widen(*a.bias.at<T>(column + 1));
    }
    if (a.residual.present()) {
      first += widen(*a.residual.at<T>(row, column));
      if (has_second) second += widen(*a.residual.at<T>(row, column + 1));
    }
    if (a.relu && first < 0) first = 0;
    if (a.relu && second < 0) second = 0;
    T* const to = a.targets.at<T>(row, column);
    if constexpr (sizeof(T) == 2) {
      if (a.aligned_targets) {
        *reinterpret_cast<std::uint32_t*>(to) = narrow_pair<T>(first, second);
        return;
      }
    }
    to[0] = narrow<T>(first);
    if (has_second) to[a.targets.step()] = narrow<T>(second);
  });
}

/// In the order of Arguments::weight.
void pack_weight(const Queue& queue, const TensorView& weight, const Arguments& a,
                 Index panel_columns, void* to) {
  const TapMatrices from(weight);
  const Index rows = a.sources.columns;
  const Index columns = a.columns;
  const Index depth = a.depth;
  const Index panels = a.panels;
  for_each(queue, a.pairs.taps * panels * depth * panel_columns, [=] __device__(Index i) {
    const Index line = i / panel_columns;
    const Index row = line % depth;
    const Index column = line / depth % panels * panel_columns + i % panel_columns;
    const View<2>& data = from.matrix;
    const bool inside = row < rows && column < columns;
    store_number(to, data.dtype, i,
                 inside ? load_number<double>(data.data, data.dtype,
                                              from.offset(line / depth / panels, row, column))
                        : 0);
  });
}

template <class T, int kColumns>
void run(Queue& queue, Arguments a, const TensorView& weight) {
  a.depth = static_cast<int>(round_up(a.sources.columns, kDepth<T>));
  a.panels = static_cast<int>(ceil_div(a.columns, kColumns));
  void* const packed = queue.scratch<std::byte>(
      checked_bytes(weight.dtype(), {a.pairs.taps, a.panels, a.depth, kColumns}));
  pack_weight(queue, weight, a, kColumns, packed);
  a.weight = packed;
  queue.launch(
      conv_kernel<T, kColumns>,
      {ceil_div(a.pairs.num_targets, kRows) * a.panels, kThreads, sizeof(Shared<T, kColumns>)}, a);
}

}  // namespace

void conv_implicit_gemm(Queue& queue, const ConvCall& call, const Config& config) {
  const Arguments a{.pairs = call.pairs,
                    .sources = call.sources,
                    .weight = nullptr,
                    .bias = call.bias,
                    .targets = call.targets,
                    .columns = call.targets.shape()[1],
                    .depth = 0,
                    .panels = 0,
                    .aligned_targets = has_aligned_packs(call.targets),
                    .residual = call.residual,
                    .relu = call.relu};
  with_element_type(call.sources.dtype(), [&]<class T>(T) {
    constexpr int kWide = sizeof(T) == 8 ? 32 : 64;
    (config["tile_columns"] == 32 ? run<T, 32> : run<T, kWide>)(queue, a, call.weight);
  });
}

}  // namespace gatherops::sparse
