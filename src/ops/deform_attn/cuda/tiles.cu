// The value's gradient for many points. `bin_kernel` sorts chunks of them by tile, `tile_kernel`
// sorts a tile's by cell and sums them, and `seam_kernel` adds up the pixels that tiles share.

#include "ops/deform_attn/cuda/choose.h"
#include "ops/deform_attn/cuda/records.h"
#include "ops/deform_attn/cuda/rows.h"

namespace gatherops::deform {
namespace dense {
namespace {

using Quad = Vector<float, 4>;

struct TileArguments {
  Problem p;
  TilePlan plan;
  TiledLevel totals;
  const Located* located;
  Divisor heads;
  Divisor levels;
  Divisor most_chunks;
  Divisor tiles;
  Record* records;        ///< [B, M, chunk, kChunk], each chunk sorted by tile.
  std::uint16_t* starts;  ///< [B, M, chunk, tiles + 1]: where a tile's records begin in a chunk.
  Quad* seams;            ///< [B, M, tile, pixel, D / 4]: a tile's share of its outer pixels.

  /// `owner` counts heads across the samples.
  [[nodiscard]] GATHEROPS_DEVICE std::uint16_t* starts_of(Index owner, const TiledLevel& level,
                                                          int chunk) const {
    return starts + owner * totals.first_start + (level.first_start + chunk * (level.tiles + 1));
  }
  [[nodiscard]] GATHEROPS_DEVICE Record* records_of(Index owner, const TiledLevel& level,
                                                    int chunk) const {
    return records + (owner * totals.first_chunk + level.first_chunk + chunk) * kChunk;
  }
};

template <bool kFused>
__global__ void __launch_bounds__(kSortThreads, 4)
    bin_kernel(const __grid_constant__ TileArguments args) {
  // Blocks that share cache lines of the locations run together.
  int sample = block_index();
  const int level = args.levels.take_remainder(sample);
  const int head = args.heads.take_remainder(sample);
  const int chunk = args.most_chunks.take_remainder(sample);
  const TiledLevel& plan = args.plan[level];
  if (chunk >= plan.chunks) return;
  auto* const sorted = reinterpret_cast<Record*>(shared_memory());
  const BlockSort sort(sorted + kChunk, plan.tiles);
  sort.clear();

  const auto points =
      read_chunk(args.p, kFused, args.located, sample, head, level, plan.points, chunk);
  std::array<int, kChunkItems> places;
  std::array<Record, kChunkItems> records;
  GATHEROPS_UNROLL
  for (int i = 0; i < kChunkItems; ++i) {
    const Spot& spot = points[i].spot;
    const int tile =
        (spot.row >> plan.row_bits) * plan.tile_columns.value() + (spot.column >> plan.column_bits);
    const int cell = (spot.row & ((1 << plan.row_bits) - 1)) << plan.column_bits |
                     (spot.column & ((1 << plan.column_bits) - 1));
    places[i] = spot.inside ? tile : -1;
    records[i] = points[i].record(args.p.heads, cell);
  }
  sync_block();
  sort.place<kTileBits>(places, kChunk);
  GATHEROPS_UNROLL
  for (int i = 0; i < kChunkItems; ++i) {
    if (places[i] >= 0) sorted[places[i]] = records[i];
  }
  const Index owner = sample * args.p.heads + head;
  std::uint16_t* const starts = args.starts_of(owner, plan, chunk);
  GATHEROPS_NO_UNROLL
  for (int tile = thread_index(); tile <= plan.tiles; tile += kSortThreads)
    starts[tile] = sort.start(tile);
  sync_block();
  Record* const to = args.records_of(owner, plan, chunk);
  const int kept = sort.start(plan.tiles);
  GATHEROPS_UNROLL
  for (int i = 0; i < kChunkItems; ++i) {
    const int at = i * kSortThreads + thread_index();
    if (at < kept) to[at] = sorted[at];
  }
}

/// A tile of rows x columns cells touches (rows + 1) x (columns + 1) pixels.
struct Tile {
  GATHEROPS_DEVICE Tile(const TileArguments& args, int number) {
    while (number >= args.plan[level + 1].first_tile) ++level;
    const TiledLevel& plan = args.plan[level];
    rows = 1 << plan.row_bits;
    columns = 1 << plan.column_bits;
    top = index = number - plan.first_tile;
    left = plan.tile_columns.take_remainder(top) * columns - 1;
    top = top * rows - 1;
  }

  [[nodiscard]] GATHEROPS_DEVICE int area() const { return (rows + 1) * (columns + 1); }

  /// In its sample, or -1 outside the map.
  [[nodiscard]] GATHEROPS_DEVICE int pixel(const Problem& p, int row, int column) const {
    const Level& in = p.levels[level];
    const unsigned y = top + row;
    const unsigned x = left + column;
    return is_below(y, in.height) && is_below(x, in.width)
               ? static_cast<int>(in.first_pixel + y * in.width + x)
               : -1;
  }

  template <int kChannels>
  [[nodiscard]] GATHEROPS_DEVICE Quad* seams(const TileArguments& args, Index owner) const {
    const int first = args.plan[level].first_seam + index * area();
    return args.seams + (owner * args.totals.first_seam + first) * (kChannels / 4);
  }

  int level = 0;
  int index;
  int rows;
  int columns;
  int top;
  int left;
};

/// A group of lanes, with eight channels each, keeps one cell's four corners in registers, so that
/// it reads a point's incoming gradient once for all four. A dense level has small tiles, in which
/// several groups share a cell.
template <class T, int kChannels>
struct CellGroups {
  static constexpr unsigned kLanes = kChannels / 8;
  static constexpr unsigned kQuads = kChannels / 4;
  static constexpr int kGroups = kSortThreads / kLanes;
  static constexpr int kGroupBits = std::countr_zero(unsigned{kGroups});
  static constexpr int kPacks = 8 / kPack<T>;
  static constexpr int kItems = 4;  ///< Records that a thread sorts at a time.

  using Bases = std::array<const T*, kPacks>;
  using Sums = std::array<std::array<float, 8>, kCorners>;

  /// The sort's memory follows.
  struct Shared {
    union {
      std::array<Record, std::size_t{kItems} * kSortThreads> records;
      std::array<std::array<std::array<Quad, kQuads>, kGroups>, kCorners> sums;
    };
    std::array<int, kSortThreads> ends;    ///< Of each chunk's records, among the tile's.
    std::array<int, kSortThreads> shifts;  ///< From there to where they lie.
    std::array<int, kSortThreads / kWarp> totals;
  };

  GATHEROPS_DEVICE static unsigned group() { return thread_index() / kLanes; }
  /// Neighbouring groups read opposite halves of a float32 row, which lie in different banks.
  GATHEROPS_DEVICE static unsigned channel(int pack) {
    return ((pack ^ group() % kPacks) * kLanes + thread_index() % kLanes) * kPack<T>;
  }

  /// Sorts the tile's records from `first` on by cell, into shared memory.
  GATHEROPS_DEVICE static void sort_records(const Record* records, int first, int total,
                                            const BlockSort& sort, Shared& shared) {
    std::array<Record, kItems> own{};
    GATHEROPS_UNROLL
    for (int i = 0; i < kItems; ++i) {
      const int at = first + i * kSortThreads + thread_index();
      if (at >= total) break;
      const int* end = shared.ends.data();
      GATHEROPS_UNROLL
      for (int step = kSortThreads / 2; step > 0; step /= 2) end += end[step - 1] <= at ? step : 0;
      own[i] =
          load_once(records + static_cast<unsigned>(at + shared.shifts[end - shared.ends.data()]));
    }
    std::array<int, kItems> places;
    GATHEROPS_UNROLL
    for (int i = 0; i < kItems; ++i) {
      const bool present = first + i * kSortThreads + thread_index() < total;
      places[i] = present ? static_cast<int>(own[i].tag % (1U << kCellBits)) : -1;
    }
    sort.place<kGroupBits>(places, total - first);
    GATHEROPS_UNROLL
    for (int i = 0; i < kItems; ++i) {
      if (places[i] >= 0) shared.records[places[i]] = own[i];
    }
  }

  /// Adds every `step`-th record from `begin` to `end`.
  GATHEROPS_DEVICE static void add_records(const Shared& shared, int begin, int end, int step,
                                           const Bases& incoming, Sums& sums) {
    constexpr int kAtOnce = 2;
    GATHEROPS_NO_UNROLL
    for (int at = begin; at < end; at += kAtOnce * step) {
      std::array<Record, kAtOnce> points{};
      std::array<std::array<Words, kPacks>, kAtOnce> packs{};
      GATHEROPS_UNROLL
      for (int j = 0; j < kAtOnce; ++j) {
        const bool present = j == 0 || at + j * step < end;
        if (present) points[j] = shared.records[at + j * step];
        GATHEROPS_UNROLL
        for (int k = 0; k < kPacks; ++k) {
          const T* const from = row_at<kChannels>(incoming[k], points[j].row());
          if (present) packs[j][k] = load_constant16(from);
        }
      }
      GATHEROPS_UNROLL
      for (int j = 0; j < kAtOnce; ++j) {
        const auto shares = corner_factors(points[j].right, points[j].below, points[j].weight);
        GATHEROPS_UNROLL
        for (int e = 0; e < 8; ++e) {
          const float gradient = unpack<T>(packs[j][e / kPack<T>])[e % kPack<T>];
          GATHEROPS_UNROLL
          for (int c = 0; c < kCorners; ++c) sums[c][e] += shares[c] * gradient;
        }
      }
    }
  }

  /// Adds up each pixel's shares. Inner pixels are finished, and outer ones go to the seams.
  GATHEROPS_DEVICE static void write_tile(const TileArguments& args, const Tile& tile, int sample,
                                          int head, int sharers, const Shared& shared) {
    const Problem& p = args.p;
    const unsigned quad = thread_index() % kQuads;
    T* const to = row_at<kChannels>(row_at<4>(static_cast<T*>(p.grad_value), quad),
                                    sample * p.pixels * p.heads + head);
    Quad* const seams = tile.seams<kChannels>(args, sample * p.heads + head) + quad;
    GATHEROPS_NO_UNROLL
    for (int at = thread_index() / kQuads; at < tile.area(); at += kSortThreads / kQuads) {
      int row = at;
      const int column = args.plan[tile.level].tile_width.take_remainder(row);
      const int pixel = tile.pixel(p, row, column);
      if (pixel < 0) continue;
      Quad sum{};
      GATHEROPS_NO_UNROLL
      for (int sharer = 0; sharer < sharers; ++sharer) {
        GATHEROPS_UNROLL
        for (int c = 0; c < kCorners; ++c) {
          const unsigned y = row - c / 2;
          const unsigned x = column - c % 2;
          Quad share{};
          if (is_below(y, tile.rows) && is_below(x, tile.columns)) {
            share = shared.sums[c][(y * tile.columns + x) * sharers + sharer][quad];
          }
          GATHEROPS_UNROLL
          for (int e = 0; e < 4; ++e) sum.at[e] += share.at[e];
        }
      }
      if (row > 0 && row < tile.rows && column > 0 && column < tile.columns) {
        store_narrowed<T, 4>(row_at<kChannels>(to, pixel * p.heads), sum.at.data());
      } else {
        *row_at<kQuads>(seams, at) = sum;
      }
    }
  }
};

template <class T, int kChannels>
__global__ void __launch_bounds__(kSortThreads, 3)
    tile_kernel(const __grid_constant__ TileArguments args) {
  using G = CellGroups<T, kChannels>;
  const Problem& p = args.p;
  auto& shared = *reinterpret_cast<G::Shared*>(shared_memory());
  int sample = block_index();
  const int head = args.heads.take_remainder(sample);
  // The last levels are usually the densest, so they start first.
  const Tile tile(args, args.tiles.value() - 1 - args.tiles.take_remainder(sample));
  const TiledLevel& plan = args.plan[tile.level];
  const Index owner = sample * p.heads + head;

  const int chunk = thread_index();
  int start = 0;
  int length = 0;
  if (chunk < plan.chunks) {
    const std::uint16_t* const starts = args.starts_of(owner, plan, chunk) + tile.index;
    start = starts[0];
    length = starts[1] - start;
  }
  const int before = sum_before(length, shared.totals.data());
  shared.ends[chunk] = before + length;
  shared.shifts[chunk] = chunk * kChunk + start - before;
  const BlockSort sort(&shared + 1, tile.rows * tile.columns);
  sort.clear();
  sync_block();
  const int total = shared.ends.back();

  const int share_bits = G::kGroupBits - plan.row_bits - plan.column_bits;
  const int sharers = 1 << share_bits;
  typename G::Bases incoming;
  GATHEROPS_UNROLL
  for (int k = 0; k < G::kPacks; ++k) {
    incoming[k] = pinned(row_at<kChannels>(static_cast<const T*>(p.grad_output) + G::channel(k),
                                           sample * p.queries * p.heads + head));
  }
  typename G::Sums sums{};
  GATHEROPS_NO_UNROLL
  for (int first = 0; first < total; first += G::kItems * kSortThreads) {
    G::sort_records(args.records_of(owner, plan, 0), first, total, sort, shared);
    const int cell = G::group() >> share_bits;
    const int begin = sort.start(cell) + (G::group() & (sharers - 1));
    const int end = sort.start(cell + 1);
    sync_block();
    sort.clear();
    G::add_records(shared, begin, end, sharers, incoming, sums);
    sync_block();
  }

  GATHEROPS_UNROLL
  for (int i = 0; i < kCorners * 2; ++i) {
    const int c = i / 2;
    const int e = i % 2 * 4;
    shared.sums[c][G::group()][(G::channel(e / kPack<T>) + e % kPack<T>) / 4] = {
        sums[c][e], sums[c][e + 1], sums[c][e + 2], sums[c][e + 3]};
  }
  sync_block();
  G::write_tile(args, tile, sample, head, sharers, shared);
}

/// A block finishes a tile's first row and first column, for all heads.
template <class T, int kChannels>
__global__ void __launch_bounds__(kSortThreads, 4)
    seam_kernel(const __grid_constant__ TileArguments args) {
  constexpr int kQuads = kChannels / 4;
  constexpr unsigned kAcross = 64;
  constexpr unsigned kDown = kSortThreads / kAcross;
  const Problem& p = args.p;
  int sample = block_index();
  const Tile tile(args, args.tiles.take_remainder(sample));
  const int tile_columns = args.plan[tile.level].tile_columns.value();
  for (int quad = thread_index() % kAcross; quad < p.heads * kQuads; quad += kAcross) {
    const Quad* const from =
        tile.seams<kChannels>(args, sample * p.heads + quad / kQuads) + quad % kQuads;
    T* const to = row_at<kChannels>(row_at<4>(static_cast<T*>(p.grad_value), quad),
                                    sample * p.pixels * p.heads);
    for (int at = thread_index() / kAcross; at < tile.rows + tile.columns - 1; at += kDown) {
      const int row = std::max(at - tile.columns + 1, 0);
      const int column = row == 0 ? at : 0;
      const int pixel = tile.pixel(p, row, column);
      if (pixel < 0) continue;
      std::array<Quad, kCorners> shares{};  // Its own, then left, above, and both.
      GATHEROPS_UNROLL
      for (int c = 0; c < kCorners; ++c) {
        const int up = c / 2;
        const int back = c % 2;
        const int offset = (row + up * tile.rows) * (tile.columns + 1) + column +
                           back * tile.columns - (up * tile_columns + back) * tile.area();
        if (up * row == 0 && back * column == 0) shares[c] = *row_at<kQuads>(from, offset);
      }
      std::array<float, 4> sum;
      GATHEROPS_UNROLL
      for (int e = 0; e < 4; ++e) {
        sum[e] = (shares[0].at[e] + shares[1].at[e]) + (shares[2].at[e] + shares[3].at[e]);
      }
      store_narrowed<T, 4>(row_at<kChannels>(to, pixel * p.heads), sum.data());
    }
  }
}

void run_tiles(Queue& queue, const BackwardCall& call, const Config& config) {
  const Problem p = problem_of(call);
  const TilePlan plan = plan_tiles(p);
  const TiledLevel& totals = plan[p.level_count];
  const int most_chunks = std::ranges::max(plan, {}, &TiledLevel::chunks).chunks;
  const int most_tiles = std::ranges::max(plan, {}, &TiledLevel::tiles).tiles;
  const Index owners = Index{p.batch} * p.heads;
  const TileArguments args{
      .p = p,
      .plan = plan,
      .totals = totals,
      .located = gather_point_gradients(queue, call, config, true),
      .heads = p.heads,
      .levels = p.level_count,
      .most_chunks = most_chunks,
      .tiles = totals.first_tile,
      .records = queue.scratch<Record>(owners * totals.first_chunk * kChunk),
      .starts = queue.scratch<std::uint16_t>(owners * totals.first_start),
      .seams = queue.scratch<Quad>(owners * totals.first_seam * p.channels / 4)};
  queue.launch(p.fused() ? bin_kernel<true> : bin_kernel<false>,
               {owners * most_chunks * p.level_count, kSortThreads,
                kChunk * Index{sizeof(Record)} + BlockSort::bytes(most_tiles)},
               args);
  with_row_type(p, [&]<class T, class Channels>(T, Channels) {
    using G = CellGroups<T, Channels::value>;
    queue.launch(tile_kernel<T, Channels::value>,
                 {owners * totals.first_tile, kSortThreads,
                  Index{sizeof(typename G::Shared)} + BlockSort::bytes(G::kGroups)},
                 args);
    queue.launch(seam_kernel<T, Channels::value>,
                 {Index{p.batch} * totals.first_tile, kSortThreads}, args);
  });
}

}  // namespace
}  // namespace dense

void deform_backward_tiles(cuda::Queue& queue, const BackwardCall& call, const Config& config) {
  dense::run_tiles(queue, call, config);
}

}  // namespace gatherops::deform
