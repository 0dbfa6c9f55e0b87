// The weight's gradient on tensor cores, in tiles that fit the channels. Blocks are dealt to the
// taps by their numbers of pairs, which the host never sees, and their sums are added in order.

#include "cuda/for_each.h"
#include "ops/sparse/conv/cuda/choose.h"
#include "ops/sparse/conv/cuda/pipeline.h"
#include "ops/sparse/conv/cuda/product.h"
#include "ops/sparse/tiles.h"

namespace gatherops::sparse {
namespace tiled {
namespace {

using RowPair = Vector<unsigned, 2>;

constexpr int kGradientStages = 3;

/// A tap's gradient is the sum, over its pairs (i, j), of left[i]^T right[j].
struct Gradient {
  Pairs pairs;
  const RowPair* rows;  ///< Of each pair.
  Pitched left;
  Pitched right;
  int parts;
  int* part_ends;  ///< [kMaxTiledTaps]: where each tap's parts end.
  float* sums;     ///< [parts, Cin, Cout]
};

/// One block's work: every `parts`-th round of one tap's pairs, from round `index`. All blocks then
/// move through the rows at the same pace, and find them in L2.
struct Share {
  int index;
  int parts;
  int first_pair;
  int pairs;
};

/// Every warp works out the same deal, and the first notes where each tap's parts end.
GATHEROPS_DEVICE Share share_of(const Gradient& g, int part, int round_pairs) {
  constexpr int kEach = kMaxTiledTaps / kWarp;
  const int first_tap = kEach * lane_index();
  const auto range_of = [&](int tap) {
    return tap < g.pairs.taps ? pairs_of_tap(g.pairs, tap) : Range{0, 0};
  };
  std::array<int, kEach> rounds;
  unsigned total = 0;
  GATHEROPS_UNROLL
  for (int i = 0; i < kEach; ++i)
    total += rounds[i] = parts_of(range_of(first_tap + i).size(), round_pairs);
  const float inverse = 1.0F / std::max(sum_of_lanes(total), 1U);
  std::array<int, kEach> given;
  const auto deal = [&](int scale) {
    int sum = 0;
    GATHEROPS_UNROLL
    for (int i = 0; i < kEach; ++i) {
      sum += given[i] =
          std::min(static_cast<int>(std::ceil(rounds[i] * inverse * scale)), rounds[i]);
    }
    return sum;
  };
  int scale =
      g.parts - static_cast<int>(g.pairs.taps) - 1;  // Rounding up adds less than one a tap.
  GATHEROPS_UNROLL
  for (int more = 16; more > 0; more /= 2) {
    if (sum_of_warp(deal(scale + more)) <= g.parts) scale += more;
  }
  int end = sum_of_earlier_lanes(deal(scale));
  Share share{};
  GATHEROPS_UNROLL
  for (int i = 0; i < kEach; ++i) {
    if (part >= end && part < end + given[i]) {
      const Range range = range_of(first_tap + i);
      share = {part - end, given[i], static_cast<int>(range.begin), static_cast<int>(range.size())};
    }
    end += given[i];
    if (block_index() == 0 && thread_index() < kWarp) g.part_ends[first_tap + i] = end;
  }
  return {sum_of_warp(share.index), sum_of_warp(share.parts), sum_of_warp(share.first_pair),
          sum_of_warp(share.pairs)};
}

/// The teams add up their sums in a fixed order, each for some of the quads.
template <class S>
GATHEROPS_DEVICE void store_part(const Gradient& g, typename S::Sums& sums, int part, int first_row,
                                 int first_column) {
  constexpr unsigned kTeamThreads = S::kThreads / S::kTeams;
  constexpr unsigned kQuads = S::kM * S::kN;
  const unsigned thread = thread_index();
  auto* const quads = reinterpret_cast<Vector<float, 4>*>(shared_memory());
  if constexpr (S::kTeams > 1) {
    static_assert(16 * kQuads * S::kThreads <= kGradientStages * S::kStageBytes);
    sync_block();
    GATHEROPS_UNROLL
    for (unsigned i = 0; i < kQuads; ++i)
      quads[i * S::kThreads + thread] = {sums[i / S::kN][i % S::kN]};
    sync_block();
  }
  const unsigned warp = own_warp();
  GATHEROPS_UNROLL
  for (unsigned i = 0; i < kQuads; ++i) {
    if (S::kTeams > 1 && i % S::kTeams != thread / kTeamThreads) continue;
    Quad& quad = sums[i / S::kN][i % S::kN];
    GATHEROPS_UNROLL
    for (unsigned team = 1; team < S::kTeams; ++team) {
      const Vector<float, 4> more =
          quads[i * S::kThreads + (thread + team * kTeamThreads) % S::kThreads];
      GATHEROPS_UNROLL
      for (int e = 0; e < 4; ++e) quad[e] += more.at[e];
    }
    const int column = first_column +
                       (warp / S::kWarpsDown % S::kWarpsAcross * S::kN + i % S::kN) * 8 +
                       thread % 4 * 2;
    GATHEROPS_UNROLL
    for (int e = 0; e < 4; e += 2) {
      const int row = first_row + (i / S::kN * S::kWarpsDown + warp % S::kWarpsDown) * 16 + 4 * e +
                      own_lane() / 4;
      if (row >= g.left.columns || column >= g.right.columns) continue;
      store_narrowed<float, 2>(
          g.sums + (Index{part} * g.left.columns + row) * g.right.columns + column, &quad[e]);
    }
  }
}

template <class T, class S>
__global__ void __launch_bounds__(S::kThreads, S::kBlocks)
    dealt_gradient_kernel(const __grid_constant__ Gradient g) {
  constexpr int kSide = S::kBlockRows;
  using Both = Slabs<S::kRoundTerms, kSide>;
  constexpr int kLanes = Both::kPacks;  // To a pair.
  constexpr int kLines = S::kThreads / kLanes;
  using Round = std::array<RowPair, S::kRoundTerms / kLines>;
  const unsigned across = parts_of(g.right.columns, kSide);
  const unsigned down = parts_of(g.left.columns, kSide);
  const int first_column = block_index() % across * kSide;
  const int first_row = block_index() / across % down * kSide;
  const int part = block_index() / across / down;
  const Share share = share_of(g, part, S::kRoundTerms);
  if (share.parts == 0) return;

  const unsigned line = static_cast<unsigned>(thread_index()) / kLanes;
  const unsigned pack = static_cast<unsigned>(thread_index()) % kLanes;
  const RowPair* const rows = g.rows + share.first_pair;
  unsigned position = share.index * S::kRoundTerms + line;
  const auto read_round = [&](Round& round) {
    GATHEROPS_UNROLL
    for (unsigned i = 0; i < round.size(); ++i) {
      const unsigned at = position + i * kLines;
      round[i] = is_below(at, share.pairs) ? load_constant(rows + at) : RowPair{~0U, ~0U};
    }
    position += share.parts * S::kRoundTerms;
  };
  const int own_row = held(first_row + 8 * pack);
  const int own_column = held(first_column + 8 * pack);
  const std::byte* const lefts = pinned(row_of(g.left.data, own_row, 2));
  const std::byte* const rights = pinned(row_of(g.right.data, own_column, 2));
  const unsigned own = held(Both::at(line, pack));
  const auto copy = [&](unsigned stage, const Round& round) {
    GATHEROPS_UNROLL
    for (unsigned i = 0; i < round.size(); ++i) {
      const auto [l, r] = round[i].at;
      const bool valid = l < g.left.rows && r < g.right.rows;
      const std::byte* const left = pinned(row_of(lefts, l, g.left.pitch));
      const std::byte* const right = pinned(row_of(rights, r, g.right.pitch));
      GATHEROPS_UNROLL
      for (int j = 0; j < kSide / 8; j += kLanes) {
        std::byte* const to = shared_memory() + (stage + Both::moved(own, i * kLines, j));
        start_copy(to, row_of(left, j, 16), valid && own_row + 8 * j < g.left.columns);
        start_copy(to + S::kLeftBytes, row_of(right, j, 16),
                   valid && own_column + 8 * j < g.right.columns);
      }
    }
  };

  // Pairs are read one round before their copies start.
  const int rounds = parts_of(parts_of(share.pairs, S::kRoundTerms) - share.index, share.parts);
  std::array<Round, kGradientStages> next;
  GATHEROPS_UNROLL
  for (Round& round : next) read_round(round);
  GATHEROPS_UNROLL
  for (int round = 0; round < kGradientStages - 1; ++round) {
    if (round < rounds) copy(round * S::kStageBytes, next[round]);
    close_copy_group();
  }
  typename S::Sums sums{};
  multiply<T, S, true, true>(sums, rounds, kGradientStages, [&](unsigned stage) {
    copy(stage, next.back());
    read_round(next.back());
  });
  store_part<S>(g, sums, part, first_row, first_column);
}

template <class S>
void launch_gradient(const Queue& queue, DType dtype, const Gradient& g) {
  const Index tiles =
      ceil_div(g.left.columns, S::kBlockRows) * ceil_div(g.right.columns, S::kBlockColumns);
  with_half_type(dtype, [&]<class T>(T) {
    queue.launch(dealt_gradient_kernel<T, S>,
                 {g.parts * tiles, S::kThreads, Index{kGradientStages} * S::kStageBytes}, g);
  });
}

const RowPair* rows_of_pairs(Queue& queue, const Pairs& pairs) {
  auto* const rows = queue.scratch<RowPair>(pairs.count);
  for_each(queue, pairs.count, [=] __device__(Index pair) {
    rows[pair] = {static_cast<unsigned>(source_row_of(pairs, pair)),
                  static_cast<unsigned>(target_row_of(pairs, pair))};
  });
  return rows;
}

void add_parts(const Queue& queue, const Gradient& g, const MutableTensorView& gradient) {
  const TapMatrices to(gradient);
  const Index columns = g.right.columns;
  const Index size = g.left.columns * columns;
  const int* const ends = g.part_ends;
  const float* const sums = g.sums;
  for_each(queue, g.pairs.taps * size, [=] __device__(Index i) {
    const Index tap = i / size;
    const Index at = i - tap * size;
    float total = 0;
    for (Index part = tap > 0 ? ends[tap - 1] : 0; part < ends[tap]; ++part)
      total += sums[part * size + at];
    store_number(to.matrix.data, to.matrix.dtype, to.offset(tap, at / columns, at % columns),
                 total);
  });
}

}  // namespace
}  // namespace tiled

void weight_gradient_dealt(Queue& queue, const WeightGradientCall& call, const Config& config) {
  using tiled::launch_gradient;
  using tiled::Shape;
  const Index parts = config["parts"];
  const tiled::Gradient g{
      .pairs = call.pairs,
      .rows = tiled::rows_of_pairs(queue, call.pairs),
      .left = call.features,
      .right = call.grad_output,
      .parts = static_cast<int>(parts),
      .part_ends = queue.scratch<int>(kMaxTiledTaps),
      .sums = queue.scratch<float>(parts * call.features.shape()[1] * call.grad_output.shape()[1])};
  const Index side = config["side"];
  (side == 16   ? launch_gradient<Shape<16, 16, 256, 1, 1, 8, 2>>
   : side == 32 ? launch_gradient<Shape<32, 32, 256, 1, 1, 8, 2>>
   : side == 64
       ? launch_gradient<Shape<64, 64, 128, 2, 2, 2, 2>>
       : launch_gradient<Shape<128, 128, 64, 4, 2, 1, 2>>)(queue, call.features.dtype(), g);
  tiled::add_parts(queue, g, call.gradient);
}

}  // namespace gatherops::sparse
