#pragma once

// Which calls the dense kernels take, and with what sizes: plain host code, for the chooser and the
// launches. A dense call has contiguous tensors, 16 or 32 channels, and indices that fit in 32
// bits. The strips and the tiles also need the level tables on the host, to size their grids.

#include <array>
#include <optional>

#include "core/config.h"
#include "core/divisor.h"
#include "cuda/runtime.h"
#include "ops/deform_attn/call.h"

namespace gatherops::deform::dense {

constexpr int kMaxLevels = 8;
constexpr int kMaxPoints = 64;
constexpr int kCorners = 4;

struct alignas(16) Level {
  int height;
  int width;
  int first_pixel;
  int first_point;
};

struct Problem {
  /// The one past the last holds S and K. With tables on the device, only `first_point` is set.
  std::array<Level, kMaxLevels + 1> levels{};
  const void* value = nullptr;       ///< [B, S, M, D]
  const void* locations = nullptr;   ///< [B, Q, M, K, 2]; or offsets.
  const void* weights = nullptr;     ///< [B, Q, M, K]; or logits.
  const void* references = nullptr;  ///< [B, Q, reference_levels, reference_size], if fused.
  const void* grad_output = nullptr;
  void* output = nullptr;
  void* grad_value = nullptr;  ///< Null if it is not wanted, like the next two.
  void* grad_locations = nullptr;
  void* grad_weights = nullptr;
  DType dtype = DType::kFloat32;
  DType location_dtype = DType::kFloat32;  ///< `dtype` or float32, like the next two.
  DType weight_dtype = DType::kFloat32;
  DType reference_dtype = DType::kFloat32;
  bool has_host_levels = false;
  int batch = 0;
  int pixels = 0;
  int queries = 0;
  int heads = 0;
  int channels = 0;
  int points = 0;
  int level_count = 0;
  int reference_levels = 0;
  int reference_size = 0;
  double box_scale = 0;

  [[nodiscard]] constexpr bool fused() const { return references != nullptr; }
  [[nodiscard]] constexpr Index rows() const { return Index{batch} * queries * heads; }
  [[nodiscard]] constexpr int points_of(int level) const {
    return levels[level + 1].first_point - levels[level].first_point;
  }
};

bool covers(const ForwardCall& call);
bool covers(const BackwardCall& call);
/// Of a call that is covered.
Problem problem_of(const ForwardCall& call);
Problem problem_of(const BackwardCall& call);

// The gathers, in rows.h.

constexpr int kSmallBlock = 256;
constexpr int kLargeBlock = 1024;
/// The backward pass needs 80 registers a thread, or about 100 if it is fused.
constexpr int large_backward_block(bool fused) { return fused ? 512 : 768; }
/// Queries whose keys fit in shared memory.
constexpr int kMostSorted = 40000;

enum class QueryOrder : std::uint8_t { kGiven, kBands, kSorted };

/// How many groups of lanes share a row's points. It decides the order of the sums, so it depends
/// on one row's sizes alone.
int parts_of(const Problem& p);

/// A block's `threads`, its `span` of queries, and their `order`.
Config rows_config(const Problem& p, const cuda::Capabilities& card, bool backward);
/// The same for a call that does not fill the card.
Config small_rows_config(const Problem& p);

// The value's gradient, in tiles.cu and strips.cu. Its sizes depend on one sample's alone.

constexpr int kSortThreads = 256;
constexpr int kChunkItems = 8;
constexpr int kChunk = kSortThreads * kChunkItems;  ///< The points that a block sorts at once.
constexpr int kTileBits = 11;                       ///< Of a tile's number in its level.
constexpr int kStripBits = 11;                      ///< Of a cell's number in its strip.
constexpr int kCellBits = 7;                        ///< Of a cell's number in its tile.

/// The `first_` fields count within one head of one sample.
struct TiledLevel {
  Divisor points;
  Divisor tile_columns;
  Divisor tile_width;   ///< In pixels.
  int column_bits = 0;  ///< Of a tile's size in cells, like the next.
  int row_bits = 0;
  int chunks = 0;
  int tiles = 0;
  int first_chunk = 0;
  int first_tile = 0;
  int first_start = 0;
  int first_seam = 0;
};

struct StripedLevel {
  Divisor points;
  Divisor width;
  int strip_rows = 0;
  int first_strip = 0;
};

/// The entry past the last level has the totals.
using TilePlan = std::array<TiledLevel, kMaxLevels + 1>;
using StripPlan = std::array<StripedLevel, kMaxLevels + 1>;

bool fits_tiles(const Problem& p);
bool fits_strips(const Problem& p);
TilePlan plan_tiles(const Problem& p);
StripPlan plan_strips(const Problem& p);

}  // namespace gatherops::deform::dense
