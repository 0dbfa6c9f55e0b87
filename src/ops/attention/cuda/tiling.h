#pragma once

// The sizes on which the chooser and the kernels must agree.

#include "ops/attention/call.h"

namespace gatherops::attend {

/// A sequence of up to kSplitRows rows, or of one query, has its keys split across blocks.
constexpr int kSplitRows = 16;
constexpr int kMaxSplits = 32;
constexpr int kShortestSplit = 256;
constexpr int kSplitAlignment = 64;

/// Such scores are never scaled: the scale joins the factor in the exponent.
inline bool has_plain_scores(const Call& call) {
  return call.scale > 1e-30 && !call.softcap && !call.slopes && !call.mask;
}

/// Whether a sequence may have more queries than those that are split.
inline bool may_have_long_sequence(const Call& call, Index split_queries) {
  return (call.dense || call.tables.cu_seqlens_q) && call.q.shape()[1] > split_queries;
}

/// One block of flash_sm80.
struct FlashTile {
  int head;  ///< Heads are padded with zeros to this many channels.
  int warps;
  int warp_rows;
  int keys;
  bool splits_keys = false;
  bool only_plain_scores = false;

  [[nodiscard]] constexpr int rows() const { return warps * warp_rows; }

  /// Q, two stages of K and V with their places, and room for the block's notes.
  [[nodiscard]] constexpr int shared_bytes() const {
    return 2 * head * (rows() + 4 * keys) + 32 * keys + 256;
  }
};

/// Best first. 32 rows to a warp halve the reads of shared memory, but leave no
/// registers for softcap, ALiBi, masks, dropout and 8-bit caches.
constexpr std::array<FlashTile, 8> kFlashTiles{{
    {.head = 64, .warps = 4, .warp_rows = 32, .keys = 64, .only_plain_scores = true},
    {.head = 64, .warps = 4, .warp_rows = 16, .keys = 64},
    {.head = 128, .warps = 4, .warp_rows = 32, .keys = 64, .only_plain_scores = true},
    {.head = 128, .warps = 4, .warp_rows = 16, .keys = 64},
    {.head = 256, .warps = 4, .warp_rows = 16, .keys = 32},
    {.head = 64, .warps = 1, .warp_rows = 16, .keys = 32, .splits_keys = true},
    {.head = 128, .warps = 1, .warp_rows = 16, .keys = 32, .splits_keys = true},
    {.head = 256, .warps = 1, .warp_rows = 16, .keys = 32, .splits_keys = true},
}};

/// One block of flash_sm90.
struct HopperTile {
  int head;  ///< Heads are padded with zeros to this many channels.
  int rows;
  int keys;
  int key_slots;  ///< Tiles of K and V that are in shared memory at once.
  int query_slots;
};

constexpr std::array<HopperTile, 3> kHopperTiles{{
    {.head = 64, .rows = 192, .keys = 128, .key_slots = 8, .query_slots = 2},
    {.head = 128, .rows = 128, .keys = 128, .key_slots = 5, .query_slots = 2},
    {.head = 256, .rows = 128, .keys = 64, .key_slots = 5, .query_slots = 1},
}};
constexpr int kHopperSharedBytes = 227 << 10;

/// flash_backward_sm80 pads heads with zeros to one of these. At 256 channels, a warp's sums for K
/// and V would take all its registers.
constexpr std::array<int, 3> kBackwardHeads{32, 64, 128};

}  // namespace gatherops::attend
