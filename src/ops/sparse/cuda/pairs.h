#pragma once

// Reads a map in a kernel. A map that has been in a caller's hands is not checked beforehand, as
// that would mean a wait, so an index that is out of range reads as "none" here, and
// raises the alarm.

#include "cuda/views.h"
#include "ops/sparse/map_data.h"

namespace gatherops::sparse {

using namespace cuda;  // NOLINT(google-build-using-namespace)

constexpr Row kNoRow = -1;

/// The first place in `range` whose value is at least `wanted`.
template <class T>
GATHEROPS_DEVICE Index first_at_least(const T* values, Range range, Index wanted) {
  while (range.begin < range.end) {
    const Index middle = (range.begin + range.end) / 2;
    if (values[middle] < wanted) {
      range.begin = middle + 1;
    } else {
      range.end = middle;
    }
  }
  return range.begin;
}

GATHEROPS_DEVICE Range pairs_of_tap(const Pairs& pairs, Index tap) {
  const Range range{pairs.tap_starts[tap], pairs.tap_starts[tap + 1]};
  if (range.begin >= 0 && range.begin <= range.end && range.end <= pairs.count) return range;
  pairs.alarm.raise(Rule::kKernelMap);
  return {0, 0};
}

/// A tap's first pair whose target lies at `position` or later.
GATHEROPS_DEVICE Index first_pair_from(const Pairs& pairs, Index tap, Index position) {
  return first_at_least(pairs.targets, pairs_of_tap(pairs, tap), position);
}

GATHEROPS_DEVICE Row row_at(const Pairs& pairs, const Row* order, Index rows, Index position) {
  const Row row = position >= 0 && position < rows ? order[position] : kNoRow;
  if (row >= 0 && row < rows) return row;
  pairs.alarm.raise(Rule::kKernelMap);
  return kNoRow;
}

GATHEROPS_DEVICE Row source_row_of(const Pairs& pairs, Index pair) {
  return row_at(pairs, pairs.source_rows, pairs.num_sources, pairs.sources[pair]);
}

GATHEROPS_DEVICE Row target_row_of(const Pairs& pairs, Index pair) {
  return row_at(pairs, pairs.target_rows, pairs.num_targets, pairs.targets[pair]);
}

/// A position outside the map, such as a tile's padding, has none.
GATHEROPS_DEVICE Row target_row_at(const Pairs& pairs, Index position) {
  if (position < 0 || position >= pairs.num_targets) return kNoRow;
  return row_at(pairs, pairs.target_rows, pairs.num_targets, position);
}

/// Calls `body(tap, source position, row, repeated)` for each pair that leads to a position, in
/// order of tap. A whole warp calls it.
template <class Body>
GATHEROPS_DEVICE void for_each_pair(const Pairs& pairs, Index position, const Body& body) {
  for (Index first_tap = 0; first_tap < pairs.taps; first_tap += kWarp) {
    const Index own_tap = first_tap + thread_index() % kWarp;
    const Range all = own_tap < pairs.taps ? pairs_of_tap(pairs, own_tap) : Range{0, 0};
    const Index begin = first_at_least(pairs.targets, all, position);
    Index end = begin;
    while (end < all.end && pairs.targets[end] == position) ++end;
    for (unsigned lanes = ballot(end > begin); lanes != 0; lanes &= lanes - 1) {
      const int lane = lowest_bit(lanes);
      const Range found{shuffle(begin, lane), shuffle(end, lane)};
      for (Index pair = found.begin; pair < found.end; ++pair) {
        const Row row = source_row_of(pairs, pair);
        const bool repeated = pair > found.begin && pairs.sources[pair] == pairs.sources[pair - 1];
        if (row != kNoRow)
          body(static_cast<Row>(first_tap + lane), pairs.sources[pair], row, repeated);
      }
    }
  }
}

}  // namespace gatherops::sparse
