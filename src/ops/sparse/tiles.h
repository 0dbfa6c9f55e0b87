#pragma once

// One side of a map, laid out for tensor cores. Rows with like neighbours share a tile, and a tile
// lists only its steps: the taps through which any of its rows has a pair.

#include <optional>

#include "ops/sparse/map_data.h"

namespace gatherops::sparse {

constexpr int kTileRows = 128;
constexpr int kMaxTiledTaps = 128;

/// The parts of one int32 tensor.
template <class Int>
struct BasicTiles {
  /// Added to the count of a tile that has a crowded row: one with several pairs through one tap.
  static constexpr int kCrowded = 256;

  static constexpr Index size(Index rows, Index taps) {
    return ceil_div(rows, kTileRows) * (kTileRows + 1) * (taps + 1);
  }

  BasicTiles(Int* data, Index rows, Index tap_count)
      : order(data),
        sources(order + round_up(rows, kTileRows)),
        counts(sources + round_up(rows, kTileRows) * tap_count),
        taps(counts + ceil_div(rows, kTileRows)) {}

  Int* order;    ///< [tiles, kTileRows]: target rows, or -1; for a crowded one, -2 - its position.
  Int* sources;  ///< [tiles, taps, kTileRows]: each step's source rows, or -1.
  Int* counts;   ///< [tiles]: the number of steps.
  Int* taps;     ///< [tiles, taps]: each step's tap, ascending.
};

using Tiles = BasicTiles<const Row>;

inline bool can_be_tiled(const Pairs& pairs) {
  return pairs.taps <= kMaxTiledTaps && pairs.num_targets > 0 && pairs.num_sources > 0 &&
         std::max({pairs.count, pairs.num_targets, pairs.num_sources}) <= Index{1} << 30;
}

/// Those of a map's outputs, or else of its inputs. Nothing if no kernel would use them.
std::optional<Tensor> tiles_of(const Context& context, const KernelMap& map, bool of_outputs);

}  // namespace gatherops::sparse
