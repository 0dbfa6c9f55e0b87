// Sparse convolution of up to 32 channels. All taps' weights stay in shared memory, and no warp
// waits for another. A lane loads one piece of a source row straight into its fragments, so the
// weight's lines are permuted to match. It keeps one running sum, which is short.

#include "ops/sparse/conv/cuda/tiled_conv.h"

namespace gatherops::sparse {
namespace tiled {
namespace {

constexpr int kNarrowWarps = 16;

/// A warp takes 16 * kM rows, and has kAtOnce steps' loads in flight.
template <class T, int kDepth, int kColumns, bool kDepthLast>
struct Narrow {
  static constexpr int kM = kColumns == 16 ? 1 : 2;
  static constexpr int kN = kColumns / 8;
  static constexpr int kAtOnce = kDepth == 16 ? 4 : 2;
  static constexpr int kWords = kDepth / 8;
  static constexpr int kRows = 16 * kM;
  static constexpr int kTapBytes = 2 * kDepth * kColumns;

  using B = Slabs<kDepth, kColumns>;
  using Piece = Vector<std::uint32_t, kWords>;
  using Rows = Vector<unsigned, 2 * kM>;
  using Pieces = std::array<Piece, std::size_t{2} * kM>;
  using Sums = std::array<std::array<Quad, kN>, kM>;

  GATHEROPS_DEVICE static void start_weights(const Conv& c) {
    constexpr int kPacks = kDepthLast ? kWords : kN;
    const int lines = kDepthLast ? c.targets.columns : c.sources.columns;
    const int length = kDepthLast ? c.sources.columns : c.targets.columns;
    for (int i = thread_index(); i < c.taps * kDepth * kN; i += kWarp * kNarrowWarps) {
      const int tap = i / (kDepth * kN);
      const int line = i % (kDepth * kN) / kPacks;
      const int pack = i % kPacks;
      const int permuted = line / 2 % kWords * 8 + line / 2 / kWords * 2 + line % 2;
      const unsigned to = kDepthLast ? 16 * i : tap * kTapBytes + B::at(permuted, pack);
      const int from = tap * c.layout.tap_pitch + line * c.layout.line_pitch + 16 * pack;
      start_copy(shared_memory() + to, c.weight + from, line < lines && 8 * pack < length);
    }
    close_copy_group();
  }

  /// `start` is the tap's first byte.
  GATHEROPS_DEVICE static void add_step(Sums& sums, const Pieces& rows, unsigned start,
                                        unsigned own_b) {
    std::array<Piece, kN> b;
    GATHEROPS_UNROLL
    for (int n = 0; n < kN; ++n) {
      if constexpr (kDepthLast) {
        b[n] = *reinterpret_cast<const Piece*>(shared_memory() +
                                               (start + own_b + n * kWarp * 4 * kWords));
      } else if (n % 2 == 0) {
        GATHEROPS_UNROLL
        for (int k = 0; k < kWords; k += 2) {
          const Words words =
              load_matrices<true>(shared_memory() + (start + B::moved(own_b, 8 * k, n)));
          GATHEROPS_UNROLL
          for (int i = 0; i < 4; ++i) b[n + i / 2].at[k + i % 2] = words[i];
        }
      }
    }
    GATHEROPS_UNROLL
    for (int k = 0; k < kWords; k += 2) {
      GATHEROPS_UNROLL
      for (int r = 0; r < 2 * kM; r += 2) {
        const Words a{rows[r].at[k], rows[r + 1].at[k], rows[r].at[k + 1], rows[r + 1].at[k + 1]};
        GATHEROPS_UNROLL
        for (int n = 0; n < kN; ++n) mma<T>(sums[r / 2][n], a, b[n].at[k], b[n].at[k + 1]);
      }
    }
  }

  /// The kRows rows from slot `first` on.
  GATHEROPS_DEVICE static void convolve(const Conv& c, unsigned first, unsigned own_b) {
    const unsigned lane = own_lane();
    const Index tile = first / kTileRows;
    const Row* const table = c.tiles.sources + tile * c.taps * kTileRows + first % kTileRows;
    const std::byte* const from = pinned(c.sources.data + lane % 4 * sizeof(Piece));
    const unsigned own_limit =
        is_below(lane % 4 * 2 * kWords, c.sources.columns) ? c.sources.rows : 0;
    std::array<Rows, kAtOnce> rows{};
    unsigned next_tap = 0;
    const auto read_steps = [&](int step, int end) {
      GATHEROPS_UNROLL
      for (int j = 0; j < kAtOnce; ++j) {
        if (step + j < end)
          rows[j] = reinterpret_cast<const Rows*>(row_of(table, step + j, kTileRows))[lane / 4];
      }
      next_tap = c.tiles.taps[tile * c.taps + std::min<int>(step + lane % kAtOnce, c.taps - 1)];
    };
    read_steps(0, c.taps);  // Before the count is known, which saves a trip to memory.
    const int steps = c.tiles.counts[tile] % Tiles::kCrowded;

    Sums sums{};
    GATHEROPS_NO_UNROLL
    for (int step = 0; step < steps; step += kAtOnce) {
      std::array<Pieces, kAtOnce> pieces{};
      GATHEROPS_UNROLL
      for (int j = 0; j < kAtOnce; ++j) {
        const unsigned limit = step + j < steps ? own_limit : 0;
        GATHEROPS_UNROLL
        for (int r = 0; r < 2 * kM; ++r) {
          const std::byte* const row = pinned(row_of(from, rows[j].at[r], c.sources.pitch));
          if (rows[j].at[r] < limit)
            pieces[j][r] = load_constant(reinterpret_cast<const Piece*>(row));
        }
      }
      const unsigned tap_start = next_tap * kTapBytes;
      read_steps(step + kAtOnce, steps);
      GATHEROPS_UNROLL
      for (int j = 0; j < kAtOnce; ++j) {
        const unsigned start = cuda::shuffle(tap_start, j);
        if (step + j >= steps) break;
        add_step(sums, pieces[j], start, own_b);
      }
    }
    store_rows<T>(c, sums, reinterpret_cast<const Rows*>(c.tiles.order + first)[lane / 4].at, 0);
  }
};

template <class T, int kDepth, int kColumns, bool kDepthLast>
__global__ void __launch_bounds__(kWarp* kNarrowWarps, kColumns == 16 ? 2 : 1)
    narrow_conv_kernel(const __grid_constant__ Conv c) {
  using N = Narrow<T, kDepth, kColumns, kDepthLast>;
  N::start_weights(c);
  const unsigned lane = own_lane();
  const unsigned own_b =
      held(kDepthLast ? lane * sizeof(typename N::Piece) : N::B::at(lane % 16, lane / 16));
  finish_copies<0>();
  sync_block();

  // Heavy tiles come first, so the warps deal them out forwards and backwards in turn.
  const unsigned units = parts_of(c.targets.rows, N::kRows);
  const unsigned hands = c.blocks * kNarrowWarps;
  const unsigned hand = own_warp() * c.blocks + block_index();
  for (unsigned deal = 0;; ++deal) {
    const unsigned unit = deal * hands + (deal % 2 == 0 ? hand : hands - 1 - hand);
    if (unit >= units) return;
    const unsigned first = unit * N::kRows;
    N::convolve(c, first, own_b);
    if (c.tiles.counts[first / kTileRows] >= Tiles::kCrowded) {
      add_crowded_rows<T>(c, {first, first + N::kRows}, {0, kColumns});
    }
  }
}

template <int kDepth, int kColumns>
void launch_narrow_conv(const Queue& queue, DType dtype, const Conv& c) {
  with_weight_type(dtype, c.layout, [&]<class T, class DepthLast>(T, DepthLast) {
    queue.launch(narrow_conv_kernel<T, kDepth, kColumns, DepthLast::value>,
                 {c.blocks, kWarp * kNarrowWarps, Index{2} * c.taps * kDepth * kColumns}, c);
  });
}

}  // namespace
}  // namespace tiled

void conv_narrow(Queue& queue, const ConvCall& call, const Config& config) {
  using tiled::launch_narrow_conv;
  tiled::Conv c(queue, call);
  c.blocks = static_cast<int>(config["blocks"]);
  (config["columns"] == 16 ? launch_narrow_conv<16, 16>
   : config["depth"] == 16 ? launch_narrow_conv<16, 32>
                           : launch_narrow_conv<32, 32>)(queue, call.sources.dtype(), c);
}

}  // namespace gatherops::sparse
