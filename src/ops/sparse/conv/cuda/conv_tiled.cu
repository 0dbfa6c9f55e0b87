// Sparse convolution on tensor cores, over a map's tiles, with the weight read where it lies. A
// tile's steps are laid end to end as one long sum, and a round takes 64 terms of it. Each step is
// padded to 32 terms, so no part of a sum mixes two taps, and a row's bits depend neither on its
// tile mates nor on the block's shape.

#include "ops/sparse/conv/cuda/tiled_conv.h"

namespace gatherops::sparse {
namespace tiled {
namespace {

/// Starts the copies of one round after another. A thread copies one pack of kEach source rows. Of
/// a [depth, columns] weight, a quarter of the block copies 16 lines, which all belong to one step.
template <class S, bool kDepthLast>
class RoundLoader {
 public:
  GATHEROPS_DEVICE RoundLoader(const Conv& c, const unsigned* sources, const int* tap_starts,
                               unsigned steps, unsigned first_column)
      : c_(c),
        sources_(sources),
        tap_starts_(tap_starts),
        steps_(steps),
        padded_(parts_of(c.sources.columns, 32) * 32) {
    const unsigned line =
        kDepthLast ? thread() / 8 : thread() / kQuarter * 16 + thread() % kQuarter / B::kPacks;
    stride_ = place_of(kRoundTerms);
    source_ = place_of(thread() % 8 * 8);
    weight_ = place_of(line);
    own_a_ = held(A::at(thread() / 8 * kEach, thread() % 8));
    own_b_ = held(S::kLeftBytes + B::at(line, thread() % B::kPacks));
    const unsigned column = held(first_column + (kDepthLast ? line : thread() % B::kPacks * 8));
    own_weight_ = pinned(row_of(c.weight, column, kDepthLast ? c.layout.line_pitch : 2));
    columns_left_ = c.targets.columns - static_cast<int>(column);
  }

  [[nodiscard]] GATHEROPS_DEVICE int rounds() const {
    return parts_of(steps_ * padded_, kRoundTerms);
  }

  GATHEROPS_DEVICE void load(unsigned stage) {
    const bool live = is_live(source_, 0);
    const unsigned step = std::min(source_.step, steps_ - 1);
    const unsigned limit = live ? c_.sources.rows : 0;
    const Rows rows =
        reinterpret_cast<const Rows*>(sources_)[step * (kTileRows / kEach) + thread() / 8];
    const std::byte* const from = pinned(row_of(c_.sources.data, source_.channel, 2));
    GATHEROPS_UNROLL
    for (int i = 0; i < kEach; ++i) {
      start_copy(shared_memory() + (stage + (own_a_ ^ i % 8 * 16) + i * 128),
                 row_of(from, rows.at[i], c_.sources.pitch), rows.at[i] < limit);
    }
    if constexpr (kDepthLast) {
      const std::byte* const matrix =
          pinned(own_weight_ + (tap_starts_[step] + 2 * static_cast<int>(source_.channel)));
      GATHEROPS_UNROLL
      for (int i = 0; i < S::kBlockColumns; i += S::kThreads / 8) {
        start_copy(shared_memory() + (stage + B::moved(own_b_, i, 0)),
                   row_of(matrix, i, c_.layout.line_pitch), live && i < columns_left_);
      }
    } else {
      load_lines(stage);
    }
    advance(source_);
  }

 private:
  static constexpr int kEach = 8 * kTileRows / S::kThreads;
  static constexpr int kQuarter = S::kThreads / 4;
  using A = Slabs<kTileRows, kRoundTerms>;
  using B = std::conditional_t<kDepthLast, Slabs<S::kBlockColumns, kRoundTerms>,
                               Slabs<kRoundTerms, S::kBlockColumns>>;
  static_assert(kDepthLast ? S::kBlockColumns % (S::kThreads / 8) == 0
                           : kQuarter / B::kPacks <= 16);

  struct alignas(16) Rows {
    std::array<unsigned, kEach> at;
  };
  struct Place {
    unsigned step;
    unsigned channel;
  };

  GATHEROPS_DEVICE static unsigned thread() { return thread_index(); }
  [[nodiscard]] GATHEROPS_DEVICE Place place_of(unsigned term) const {
    return {term / padded_, term % padded_};
  }
  [[nodiscard]] GATHEROPS_DEVICE bool is_live(Place place, int further) const {
    return place.step < steps_ && static_cast<int>(place.channel) + further < c_.sources.columns;
  }
  GATHEROPS_DEVICE void advance(Place& place) const {
    place = {place.step + stride_.step, place.channel + stride_.channel};
    if (place.channel >= padded_) place = {place.step + 1, place.channel - padded_};
  }

  GATHEROPS_DEVICE void load_lines(unsigned stage) {
    const int start = tap_starts_[std::min(weight_.step, steps_ - 1)];
    const std::byte* const matrix =
        pinned(own_weight_ + (start + static_cast<int>(weight_.channel) * c_.layout.line_pitch));
    GATHEROPS_UNROLL
    for (int i = 0; i < 16; i += kQuarter / B::kPacks) {
      const int valid = is_live(weight_, i) ? columns_left_ : 0;
      const unsigned to = stage + (own_b_ ^ i % 8 * B::kPacks / 8 * 16) + i * B::kRowBytes;
      const std::byte* const line = pinned(row_of(matrix, i, c_.layout.line_pitch));
      GATHEROPS_UNROLL
      for (int j = 0; j < S::kBlockColumns; j += B::kSlab) {
        start_copy(shared_memory() + (to + j / B::kSlab * B::kSlabBytes), row_of(line, j, 2),
                   j < valid);
      }
    }
    advance(weight_);
  }

  const Conv& c_;
  const unsigned* sources_;  // [steps, kTileRows]
  const int* tap_starts_;    // [steps], in bytes of the weight.
  unsigned steps_;
  unsigned padded_;
  Place stride_{};
  Place source_{};
  Place weight_{};
  unsigned own_a_;
  unsigned own_b_;
  const std::byte* own_weight_;
  int columns_left_;
};

template <class T, class S, bool kDepthLast>
__global__ void __launch_bounds__(S::kThreads, S::kBlocks)
    tiled_conv_kernel(const __grid_constant__ Conv c) {
  auto* const order =
      reinterpret_cast<unsigned*>(row_of(shared_memory(), c.stages, S::kStageBytes));
  unsigned* const sources = order + kTileRows;
  auto* const tap_starts = reinterpret_cast<int*>(row_of(sources, c.taps, kTileRows));
  const unsigned thread = thread_index();
  const unsigned panels = parts_of(c.targets.columns, S::kBlockColumns);
  const unsigned first_column = block_index() % panels * S::kBlockColumns;
  const Index tile = block_index() / panels;

  // First, so that nothing of it holds a register while the sums need them all.
  if (c.tiles.counts[tile] >= Tiles::kCrowded) {
    constexpr Index kShare = Index{kTileRows} * kWarp / S::kThreads;
    const Index first = tile * kTileRows + own_warp() * kShare;
    add_crowded_rows<T>(c, {first, first + kShare},
                        {first_column, first_column + S::kBlockColumns});
  }

  const unsigned steps = c.tiles.counts[tile] % Tiles::kCrowded;
  if (thread < steps)
    tap_starts[thread] = c.tiles.taps[tile * c.taps + thread] * c.layout.tap_pitch;
  for (unsigned i = 4 * thread; i < steps * kTileRows; i += 4 * S::kThreads) {
    start_copy(sources + i, c.tiles.sources + tile * c.taps * kTileRows + i, true);
  }
  if (const unsigned i = 4 * thread; i < kTileRows) {
    start_copy(order + i, c.tiles.order + tile * kTileRows + i, true);
  }
  close_copy_group();

  RoundLoader<S, kDepthLast> loader(c, sources, tap_starts, steps, first_column);
  const int rounds = loader.rounds();
  finish_copies<0>();
  sync_block();
  GATHEROPS_NO_UNROLL
  for (int round = 0; round < c.stages - 1; ++round) {
    if (round < rounds) loader.load(round * S::kStageBytes);
    close_copy_group();
  }
  typename S::Sums sums{};
  multiply<T, S, false, !kDepthLast>(sums, rounds, c.stages,
                                     [&](unsigned stage) { loader.load(stage); });

  const unsigned warp = own_warp();
  std::array<unsigned, std::size_t{2} * S::kM> targets;
  GATHEROPS_UNROLL
  for (unsigned r = 0; r < targets.size(); ++r) {
    const unsigned row =
        (r / 2 * S::kWarpsDown + warp % S::kWarpsDown) * 16 + r % 2 * 8 + own_lane() / 4;
    targets[r] = order[row];
  }
  // Worked out again, as keeping it through the loop spills.
  const unsigned own_panel = held(block_index()) % parts_of(c.targets.columns, S::kBlockColumns);
  store_rows<T>(c, sums, targets, own_panel * S::kBlockColumns + warp / S::kWarpsDown * S::kN * 8);
}

template <class S>
void launch_tiled_conv(const Queue& queue, DType dtype, const Conv& c) {
  const Grid grid{
      ceil_div(c.targets.rows, kTileRows) * ceil_div(c.targets.columns, S::kBlockColumns),
      S::kThreads, conv_shared_bytes(S::kBlockColumns, c.stages, c.taps)};
  with_weight_type(dtype, c.layout, [&]<class T, class DepthLast>(T, DepthLast) {
    queue.launch(tiled_conv_kernel<T, S, DepthLast::value>, grid, c);
  });
}

template <int kColumns, int kDown, int kAcross, int kResident>
using ConvShape = Shape<kTileRows, kColumns, kRoundTerms, kDown, kAcross, 1, kResident>;

}  // namespace
}  // namespace tiled

void conv_tiled(Queue& queue, const ConvCall& call, const Config& config) {
  using tiled::ConvShape;
  using tiled::launch_tiled_conv;
  tiled::Conv c(queue, call);
  c.stages = static_cast<int>(config["stages"]);
  const Index columns = config["columns"];
  (columns == 32   ? launch_tiled_conv<ConvShape<32, 4, 1, 4>>
   : columns == 64 ? launch_tiled_conv<ConvShape<64, 4, 2, 2>>
   : columns == 96 ? launch_tiled_conv<ConvShape<96, 4, 1, 2>>
                   : launch_tiled_conv<ConvShape<128, 2, 2, 2>>)(queue, call.sources.dtype(), c);
}

}  // namespace gatherops::sparse
