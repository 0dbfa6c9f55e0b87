#pragma once

// The value's gradient of a dense call needs no atomics: points are sorted by cell, and each pixel
// is summed in registers and written once. Every sort has a fixed order, so the bits always repeat.

#include "cuda/block_sort.h"
#include "ops/deform_attn/cuda/cells.h"

namespace gatherops::deform::dense {

static_assert(kSortThreads == BlockSort::kThreads);

/// A point, as it is sorted.
struct alignas(16) Record {
  float right;
  float below;
  float weight;
  unsigned tag;  ///< The query times the heads, above kCellBits for the cell in its tile.

  [[nodiscard]] GATHEROPS_DEVICE int row() const { return static_cast<int>(tag) >> kCellBits; }
};

struct LevelPoint {
  Spot spot;
  float weight;
  int query;

  [[nodiscard]] GATHEROPS_DEVICE Record record(int heads, int cell) const {
    return {spot.right, spot.below, weight,
            static_cast<unsigned>(query) * heads << kCellBits | cell};
  }
};

/// Of a call that is not fused, whose points are float32 or T.
template <class T>
GATHEROPS_DEVICE void read_points(const Problem& p, int level,
                                  const std::array<unsigned, kChunkItems>& at,
                                  std::array<LevelPoint, kChunkItems>& own) {
  std::array<Loaded<T, 2>, kChunkItems> xy;
  std::array<Loaded<T, 1>, kChunkItems> weights;
  GATHEROPS_UNROLL
  for (int i = 0; i < kChunkItems; ++i) {
    xy[i].load(p.locations, p.location_dtype, at[i]);
    weights[i].load(p.weights, p.weight_dtype, at[i]);
  }
  GATHEROPS_UNROLL
  for (int i = 0; i < kChunkItems; ++i) {
    own[i].spot =
        locate(xy[i].get(p.location_dtype, 0), xy[i].get(p.location_dtype, 1), p.levels[level]);
    own[i].weight = weights[i].get(p.weight_dtype);
  }
}

/// This thread's share of a chunk of one level's points, for one head. `located` has those of a
/// fused call.
GATHEROPS_DEVICE std::array<LevelPoint, kChunkItems> read_chunk(const Problem& p, bool fused,
                                                                const Located* located, int sample,
                                                                int head, int level,
                                                                const Divisor& points, int chunk) {
  const unsigned origin =
      (sample * p.queries * p.heads + head) * p.points + p.levels[level].first_point;
  std::array<LevelPoint, kChunkItems> own;
  std::array<unsigned, kChunkItems> at;
  GATHEROPS_UNROLL
  for (int i = 0; i < kChunkItems; ++i) {
    own[i].query = chunk * kChunk + i * kSortThreads + thread_index();
    const int point = points.take_remainder(own[i].query);
    // Past the end it reads the last query again, which spares a branch around each load.
    at[i] = origin + std::min(own[i].query, p.queries - 1) * (p.heads * p.points) + point;
  }
  if (fused) {
    GATHEROPS_UNROLL
    for (int i = 0; i < kChunkItems; ++i) {
      const auto [right, below, weight, cell] = load_once(located + at[i]);
      own[i].spot = {cell & 0xFFFF, cell >> 16, right, below, cell >= 0};
      own[i].weight = weight;
    }
  } else if (p.dtype == DType::kBFloat16) {
    read_points<BFloat16>(p, level, at, own);
  } else {
    read_points<Half>(p, level, at, own);
  }
  GATHEROPS_UNROLL
  for (LevelPoint& point : own) point.spot.inside &= point.query < p.queries;
  return own;
}

}  // namespace gatherops::deform::dense
