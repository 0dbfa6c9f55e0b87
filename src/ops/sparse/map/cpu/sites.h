#pragma once

#include <span>

#include "core/scratch.h"
#include "ops/sparse/map/call.h"

// Sorted lists of keys. A coarse site's key is that of its window's first cell, so both sides of a
// map share one key space, in which a tap is a constant step.

namespace gatherops::sparse {

struct Sites {
  /// A search may read this many keys past the end, which are larger than any other.
  static constexpr Index kSentinels = 4;

  Sites(const Context& context, Index size);

  [[nodiscard]] std::span<const Key> list() const {
    return {keys.data(), static_cast<std::size_t>(count)};
  }

  Index count;
  bool has_repeats = false;
  Scratch<Key> keys;
  Scratch<Row> positions;  ///< Of each key's row.
};

/// One entry for each row of the fine or the coarse side. Fills `order` with the row at each
/// position.
Sites sorted_sites(const Context& context, const MapProblem& problem, const Tensor& coords,
                   bool coarse, Row* order);

/// The first entry of each key; nothing if no key repeats.
std::optional<Sites> without_repeats(const Context& context, const Sites& sites);

/// Every output whose window holds one of `inputs`, which has no repeats.
Sites reached_outputs(const Context& context, const MapProblem& problem, const Sites& inputs);

struct OutputRows {
  Tensor coords;
  Tensor order;
};

/// Each output's row is its position. Also fills in `outputs.positions`.
OutputRows output_rows(const Context& context, const MapProblem& problem, const Sites& outputs);

}  // namespace gatherops::sparse
