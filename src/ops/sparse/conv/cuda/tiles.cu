// Lays a side of a map out in tiles, in up to three launches and with no wait. Rows are sorted by a
// class of 11 bits that says where they have neighbours. The order changes no bit of any result.

#include "ops/sparse/tiles.h"

#include "core/new_tensor.h"
#include "cuda/block_sort.h"
#include "cuda/for_each.h"
#include "cuda/shared_tile.h"
#include "ops/sparse/conv/cuda/choose.h"
#include "ops/sparse/cuda/pairs.h"

namespace gatherops::sparse {
namespace tiling {

constexpr int kBlock = BlockSort::kThreads;
constexpr int kItems = 8;
constexpr int kChunk = kBlock * kItems;
/// Rows stay within a segment of this many chunks, whose sources then fit in L2.
constexpr int kSegmentChunks = 64;
constexpr int kClassBits = 11;
constexpr int kClasses = 1 << kClassBits;

struct Work {
  Pairs pairs;
  std::array<int, kMaxAxes> kernel;
  int axes;
  int taps;
  int chunks;
  Row* table;             ///< [positions, taps]: source rows.
  std::uint8_t* crowded;  ///< [positions]: whether a row has several pairs through one tap.
  int* ranked;            ///< [positions]: the place in its chunk, above the bucket.
  std::uint16_t* starts;  ///< [chunks, kClasses + 1]: where each bucket begins in a chunk.
  Row* sorted;            ///< Positions.
  BasicTiles<Row> tiles;
};

/// 0, 1 or 2: whether a tap lies before, on or after the window's centre along an axis.
GATHEROPS_DEVICE int side_of_centre(const Work& w, int tap, int axis) {
  for (int later = axis + 1; later < w.axes; ++later) tap /= w.kernel[later];
  const int twice = 2 * (tap % w.kernel[axis]) - (w.kernel[axis] - 1);
  return twice < 0 ? 0 : twice == 0 ? 1 : 2;
}

/// A row's class is the OR of its taps' bits. Nine bits tell where it has neighbours when seen
/// along the `flat` axis, and two whether it has any above and below.
GATHEROPS_DEVICE unsigned class_of_tap(const Work& w, int tap, int flat) {
  if (w.taps <= kClassBits) return 1U << tap;
  unsigned height = 0;
  unsigned place = 0;
  for (int axis = w.axes - 1; axis >= 0; --axis) {
    const int side = side_of_centre(w, tap, axis);
    if (axis != flat) place = place / 3 + 3 * side;
    if (axis == flat && side != 1) height = 1U << (9 + side / 2);
  }
  return height | 1U << place;
}

struct TapTables {
  std::array<Range, kMaxTiledTaps> pairs;  ///< Those that lead to the block's positions.
  std::array<unsigned, kMaxTiledTaps> classes;
  std::array<unsigned, kMaxAxes> off_centre;  ///< The pairs that move along each axis.
};

/// Needs a barrier afterwards.
GATHEROPS_DEVICE void find_pairs(const Work& w, Range positions, TapTables& shared) {
  static_assert(2 * kMaxTiledTaps <= kBlock);
  const int tap = thread_index() / 2;
  if (tap >= w.taps) return;
  const Range all = pairs_of_tap(w.pairs, tap);
  // The outer blocks take what lies outside, so that it raises the alarm.
  if (thread_index() % 2 == 0) {
    shared.pairs[tap].begin =
        positions.begin == 0 ? all.begin : first_at_least(w.pairs.targets, all, positions.begin);
  } else {
    shared.pairs[tap].end = positions.end == w.pairs.num_targets
                                ? all.end
                                : first_at_least(w.pairs.targets, all, positions.end);
  }
}

/// Calls `body(tap, pair, position)` for the pairs that `find_pairs` found. Warps share the taps.
template <class Body>
GATHEROPS_DEVICE void for_each_found(const Work& w, Range positions, const TapTables& shared,
                                     const Body& body) {
  for (int tap = warp_index(); tap < w.taps; tap += kBlock / kWarp) {
    for (Index pair = shared.pairs[tap].begin + lane_index(); pair < shared.pairs[tap].end;
         pair += kWarp) {
      const Row position = w.pairs.targets[pair];
      if (position >= positions.begin && position < positions.end) {
        body(tap, pair, position);
      } else {
        w.pairs.alarm.raise(Rule::kKernelMap);
      }
    }
  }
}

/// Ends with a barrier. The flat axis is the one that fewest pairs move along: a scan's height.
GATHEROPS_DEVICE void classify_taps(const Work& w, TapTables& shared) {
  const int tap = thread_index();
  if (tap < kMaxAxes) shared.off_centre[tap] = 0;
  sync_block();
  if (tap < w.taps) {
    const Range range = pairs_of_tap(w.pairs, tap);
    for (int axis = 0; axis < w.axes; ++axis) {
      if (side_of_centre(w, tap, axis) != 1)
        atomic_add<unsigned>(&shared.off_centre[axis], range.size());
    }
  }
  sync_block();
  int flat = 0;
  for (int axis = 1; axis < w.axes; ++axis) {
    if (shared.off_centre[axis] < shared.off_centre[flat]) flat = axis;
  }
  if (tap < w.taps) shared.classes[tap] = class_of_tap(w, tap, flat);
  sync_block();
}

/// Writes the table's rows for kBlock positions.
GATHEROPS_DEVICE void spread_pairs(const Work& w, Index block) {
  auto& shared = *reinterpret_cast<TapTables*>(shared_memory());
  const Range positions{block * kBlock, std::min((block + 1) * kBlock, w.pairs.num_targets)};
  find_pairs(w, positions, shared);
  for (Index i = positions.begin * w.taps + thread_index(); i < positions.end * w.taps; i += kBlock)
    w.table[i] = kNoRow;
  auto* const crowded = reinterpret_cast<int*>(&shared + 1);
  crowded[thread_index()] = 0;
  sync_block();
  for_each_found(w, positions, shared, [&](int tap, Index pair, Row position) {
    if (pair > shared.pairs[tap].begin && w.pairs.targets[pair - 1] == position) {
      atomic_or(crowded + (position - positions.begin), 1);
    } else {
      w.table[Index{position} * w.taps + tap] = source_row_of(w.pairs, pair);
    }
  });
  sync_block();
  if (thread_index() < positions.size())
    w.crowded[positions.begin + thread_index()] = crowded[thread_index()];
}

/// Gray order makes neighbouring classes differ in one bit. Those with most taps come first.
GATHEROPS_DEVICE int bucket_of(unsigned code) {
  GATHEROPS_UNROLL
  for (int shift = 1; shift < kClassBits; shift *= 2) code ^= code >> shift;
  return static_cast<int>((code & 511) | (0b01'00'10'11U >> (code >> 9) * 2 & 3) << 9);
}

/// The sort's memory follows.
struct alignas(16) Ranking {
  TapTables taps;
  std::array<unsigned, kChunk> classes;
};

/// Sorts one chunk's positions by class.
GATHEROPS_DEVICE void rank_chunk(const Work& w, Index chunk) {
  auto& shared = *reinterpret_cast<Ranking*>(shared_memory());
  const Range positions{chunk * kChunk, std::min((chunk + 1) * kChunk, w.pairs.num_targets)};
  const BlockSort sort(&shared + 1, kClasses);
  sort.clear();
  for (int i = thread_index(); i < kChunk; i += kBlock) shared.classes[i] = 0;
  find_pairs(w, positions, shared.taps);
  classify_taps(w, shared.taps);
  for_each_found(w, positions, shared.taps, [&](int tap, Index /*pair*/, Row position) {
    atomic_or(&shared.classes[position - positions.begin], shared.taps.classes[tap]);
  });
  sync_block();
  const auto first = static_cast<int>(positions.begin + thread_index());
  std::array<int, kItems> buckets;
  GATHEROPS_UNROLL
  for (int i = 0; i < kItems; ++i) {
    const bool exists = first + i * kBlock < positions.end;
    buckets[i] = exists ? bucket_of(shared.classes[i * kBlock + thread_index()]) : -1;
  }
  std::array<int, kItems> places = buckets;
  sort.place<kClassBits>(places, kChunk);
  GATHEROPS_UNROLL
  for (int i = 0; i < kItems; ++i) {
    if (buckets[i] < 0) continue;
    if (w.chunks == 1) w.sorted[places[i]] = first + i * kBlock;
    w.ranked[first + i * kBlock] = places[i] << kClassBits | buckets[i];
  }
  std::uint16_t* const starts = w.starts + chunk * (kClasses + 1);
  for (int bucket = thread_index(); bucket <= kClasses; bucket += kBlock)
    starts[bucket] = sort.start(bucket);
}

/// The two jobs are independent. The ranking blocks take longer, so they come first.
__global__ void __launch_bounds__(kBlock, 2)
    rank_and_spread_kernel(const __grid_constant__ Work w) {
  if (block_index() < w.chunks) return rank_chunk(w, block_index());
  spread_pairs(w, block_index() - w.chunks);
}

/// Before a row come the lower buckets of every chunk in its segment, and its own of earlier
/// chunks.
__global__ void __launch_bounds__(kPlainThreads)
    merge_chunks_kernel(const __grid_constant__ Work w) {
  const Index position = global_thread();
  if (position >= w.pairs.num_targets) return;
  const Index own = position / kChunk;
  const Index begin = own / kSegmentChunks * kSegmentChunks;
  const Index end = std::min(begin + kSegmentChunks, ceil_div(w.pairs.num_targets, kChunk));
  const int ranked = w.ranked[position];
  const std::uint16_t* const starts = w.starts + ranked % kClasses;
  Index place = begin * kChunk + (ranked >> kClassBits);
  for (Index chunk = begin; chunk < end; ++chunk) {
    if (chunk != own) place += starts[chunk * (kClasses + 1) + (chunk < own ? 1 : 0)];
  }
  w.sorted[place] = static_cast<Row>(position);
}

struct Transposed {
  std::array<std::array<Row, kTileRows + 1>, kWarp> columns;
  std::array<unsigned, kBlock / kWarp> live;  ///< A bit for each tap that a warp's rows have.
  int crowded;
};

/// Transposes one tile's rows of the table, and drops the taps that none of them has.
__global__ void __launch_bounds__(kBlock) steps_kernel(const __grid_constant__ Work w) {
  constexpr int kEach = kTileRows * kWarp / kBlock;
  auto& shared = *reinterpret_cast<Transposed*>(shared_memory());
  const Index tile = block_index();
  const int lane = lane_index();
  const Index slot = tile * kTileRows + Index{warp_index()} * kEach + lane % kEach;
  const Row position = slot < w.pairs.num_targets ? w.sorted[slot] : kNoRow;
  const bool crowded = position != kNoRow && w.crowded[position] != 0;
  if (lane < kEach)
    w.tiles.order[slot] = crowded ? -2 - position : target_row_at(w.pairs, position);
  if (thread_index() == 0) shared.crowded = 0;

  int count = 0;
  for (int first = 0; first < w.taps; first += kWarp) {
    const int tap = first + lane;
    sync_block();
    bool any = false;
    GATHEROPS_UNROLL
    for (int i = 0; i < kEach; ++i) {
      const Index other = cuda::shuffle(position, i);
      const Row source = other != kNoRow && tap < w.taps ? w.table[other * w.taps + tap] : kNoRow;
      shared.columns[lane][warp_index() * kEach + i] = source;
      any |= source != kNoRow;
    }
    unsigned live = ballot(any);
    if (lane == 0) shared.live[warp_index()] = live;
    if (crowded) atomic_or(&shared.crowded, +Tiles::kCrowded);
    sync_block();
    for (const unsigned taps : shared.live) live |= taps;
    for (int column = warp_index(); column < kWarp; column += kBlock / kWarp) {
      if ((live >> column & 1) == 0) continue;
      const Index step = tile * w.taps + count + count_bits(live & ((1U << column) - 1));
      if (lane == 0) w.tiles.taps[step] = first + column;
      for (int i = lane; i < kTileRows; i += kWarp)
        w.tiles.sources[step * kTileRows + i] = shared.columns[column][i];
    }
    count += count_bits(live);
  }
  if (thread_index() == 0) w.tiles.counts[tile] = count + shared.crowded;
}

}  // namespace tiling

void write_tiles(Queue& queue, const TileCall& call, Row* to) {
  using namespace tiling;  // NOLINT(google-build-using-namespace)
  const Pairs& pairs = call.pairs;
  const Index rows = pairs.num_targets;
  const Index chunks = ceil_div(rows, kChunk);
  Work w{.pairs = pairs,
         .kernel = {},
         .axes = call.kernel_size.size(),
         .taps = static_cast<int>(pairs.taps),
         .chunks = static_cast<int>(chunks),
         .table = queue.scratch<Row>(rows * pairs.taps),
         .crowded = queue.scratch<std::uint8_t>(rows),
         .ranked = queue.scratch<int>(rows),
         .starts = queue.scratch<std::uint16_t>(chunks * (kClasses + 1)),
         .sorted = queue.scratch<Row>(rows),
         .tiles = {to, rows, pairs.taps}};
  std::ranges::copy(call.kernel_size, w.kernel.begin());
  queue.launch(rank_and_spread_kernel,
               {chunks + ceil_div(rows, kBlock), kBlock,
                Index{sizeof(Ranking)} + BlockSort::bytes(kClasses)},
               w);
  if (chunks > 1) queue.launch(merge_chunks_kernel, threads_for(rows), w);
  queue.launch(steps_kernel, {ceil_div(rows, kTileRows), kBlock, sizeof(Transposed)}, w);
}

Tensor tiles_cuda(Queue& queue, const TileCall& call, const Config& /*config*/) {
  Tensor tiles =
      queue.result(DType::kInt32, {Tiles::size(call.pairs.num_targets, call.pairs.taps)});
  write_tiles(queue, call, data_of<Row>(tiles));
  return tiles;
}

}  // namespace gatherops::sparse
