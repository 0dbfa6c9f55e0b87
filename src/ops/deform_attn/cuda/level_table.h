#pragma once

#include <algorithm>

#include "cuda/numbers.h"

namespace gatherops::deform {

struct CheckedLevel {
  int height;  ///< Negative if the level does not lie within the value.
  int width;
  int first_pixel;
};

/// From tables that the host may not have read: `side_at(level, axis)` and `start_at(level)`.
template <class SideAt, class StartAt>
GATHEROPS_DEVICE CheckedLevel read_level(int level, int levels, Index pixels, bool has_starts,
                                         const SideAt& side_at, const StartAt& start_at) {
  // Capped, so that no product or sum overflows.
  const auto side = [&](int of, int axis) {
    const Index size = side_at(of, axis);
    return size < 0 ? Index{-1} : std::min(size, pixels + 1);
  };
  const auto area = [&](int of) {
    const Index height = side(of, 0);
    const Index width = side(of, 1);
    return height < 0 || width < 0 ? pixels + 1 : std::min(height * width, pixels + 1);
  };
  Index first = has_starts ? start_at(level) : 0;
  GATHEROPS_NO_UNROLL
  for (int earlier = 0; earlier < level && !has_starts; ++earlier) first += area(earlier);
  const bool must_fill = !has_starts && level == levels - 1;
  const Index room = pixels - area(level);
  const bool fits = first >= 0 && (must_fill ? first == room : first <= room);
  return {fits ? static_cast<int>(side(level, 0)) : -1, static_cast<int>(side(level, 1)),
          static_cast<int>(first)};
}

}  // namespace gatherops::deform
