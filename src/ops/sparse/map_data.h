#pragma once

#include <algorithm>
#include <cstdint>
#include <limits>
#include <memory>
#include <optional>
#include <utility>

#include "core/alarm.h"
#include "core/arithmetic.h"
#include "gatherops/sparse.h"

namespace gatherops::sparse {

constexpr int kMaxAxes = 7;

/// The inputs or the outputs of a map. Pairs name rows by their position in coordinate order. A
/// run of positions is thus a patch of space, whose neighbours stay in cache however the rows are
/// shuffled. And as a tap shifts all sites alike, one list is sorted for both sides at once: only a
/// map from pairs holds two.
struct Side {
  Tensor order;  ///< [rows] int32: the row at each position.
  Tensor own;    ///< [P] int32: each pair's position on this side. Sorted within each tap.
  Tensor other;  ///< [P] int32: the same pair's position on the other side.
  std::optional<Tensor> coords{};
  Dims shape{};
  std::optional<Tensor> tiles{};  ///< As tiles.h says, if they have been laid out.

  [[nodiscard]] Index rows() const { return order.shape()[0]; }
};

struct MapData {
  Dims kernel_size;
  /// [taps + 1] int64: where each tap's pairs begin. After the last, the lists may have spare
  /// zeros.
  Tensor tap_starts;
  Side inputs;
  Side outputs;
  /// False if the tensors have been in a caller's hands, so that each call must check them.
  bool trusted = true;

  static const MapData& of(const KernelMap& map) { return *map.data_; }
  static KernelMap wrap(MapData data) {
    return KernelMap(std::make_shared<const MapData>(std::move(data)));
  }
};

/// The order of a side whose positions are its rows.
Tensor rows_in_order(const Context& context, Index rows);

/// A checked map as a kernel walks it: from sources to the targets that they add to.
struct Pairs {
  Index taps;
  const Index* tap_starts;
  const Row* targets;  ///< Positions, sorted within each tap.
  const Row* sources;
  const Row* target_rows;  ///< By position.
  const Row* source_rows;
  Index num_targets;
  Index num_sources;
  Index count;       ///< On a GPU, with any spare room.
  const Row* tiles;  ///< Of the targets, or null.
  bool listed;       ///< Whether the map is from pairs, and so holds two lists.
  cuda::Alarm alarm;

  [[nodiscard]] Index target_row(Index pair) const { return target_rows[targets[pair]]; }
  [[nodiscard]] Index source_row(Index pair) const { return source_rows[sources[pair]]; }

  /// The targets for a task that visits every tap: `usual`, or with very many taps enough that the
  /// visits cost no more than the pairs.
  [[nodiscard]] Index block_rows(Index usual) const {
    return std::max(usual, std::min(num_targets, taps * num_targets / (count + num_targets + 1)));
  }

  /// One tap's pairs whose targets lie at `positions`.
  [[nodiscard]] Range find(Index tap, Range positions) const {
    const Row* const end = targets + tap_starts[tap + 1];
    const Row* const first = std::lower_bound(targets + tap_starts[tap], end, positions.begin);
    return {.begin = first - targets, .end = std::lower_bound(first, end, positions.end) - targets};
  }
};

}  // namespace gatherops::sparse
