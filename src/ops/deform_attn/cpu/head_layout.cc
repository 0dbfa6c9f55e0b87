#include "ops/deform_attn/cpu/head_layout.h"

#include <algorithm>

namespace gatherops::deform {

HeadLayout HeadLayout::plain(const Problem& problem) {
  HeadLayout layout;
  layout.maps_ = {{0, 1, problem.pixels, 1, problem.pixels, 1 + problem.pixels}};
  return layout;
}

HeadLayout HeadLayout::bordered(const Problem& problem) {
  // One column is the right border of a row and the left of the next, and so it is between levels.
  HeadLayout layout;
  Index start = std::ranges::max(problem.levels, {}, &Level::width).width + 3;
  for (std::size_t l = 0; l < problem.levels.size(); ++l) {
    const Level& level = problem.levels[l];
    const Index pitch = level.width + 1;
    const Index next_pitch = l + 1 < problem.levels.size() ? problem.levels[l + 1].width + 1 : 0;
    const Index end = start + level.height * pitch + std::max(pitch, next_pitch) + 1;
    layout.maps_.push_back({level.first_pixel, level.height, level.width, start, pitch, end});
    start = end;
  }
  return layout;
}

}  // namespace gatherops::deform
