// The definition of voxelize.

#include <map>
#include <vector>

#include "core/config.h"
#include "core/element.h"
#include "core/new_tensor.h"
#include "core/token_rows.h"
#include "ops/sparse/voxelize/call.h"

namespace gatherops::sparse {

Voxels voxelize_reference(const Context& context, const VoxelProblem& problem,
                          const Config& /*config*/) {
  std::map<VoxelProblem::Cell, Index> numbers;
  std::vector<std::vector<Index>> members;
  for (Index point = 0; point < problem.count; ++point) {
    const auto cell = problem.cell_of(point);
    if (!cell || (!numbers.contains(*cell) && std::ssize(members) == problem.max_voxels)) continue;
    if (numbers.emplace(*cell, std::ssize(members)).second) members.emplace_back();
    members[numbers[*cell]].push_back(point);
  }

  Voxels voxels = problem.new_host_voxels(context, std::ssize(members));
  std::fill_n(data_of<Index>(voxels.point_to_voxel), problem.count, -1);
  const MutableTokenRows features(voxels.features, problem.max_points ? 1 : 0);
  for (const auto& [cell, voxel] : numbers) {
    const std::vector<Index>& points = members[voxel];
    const Index count = std::min(std::ssize(points), problem.max_points.value_or(kMaxRows));
    std::ranges::copy(cell, data_of<Row>(voxels.coords) + 3 * voxel);
    data_of<Row>(voxels.counts)[voxel] = static_cast<Row>(count);
    for (const Index point : points) data_of<Index>(voxels.point_to_voxel)[point] = voxel;
    for (Index c = 0; c < problem.rows.columns; ++c) {
      double sum = 0;
      for (Index i = 0; i < count; ++i) {
        const double value = get(problem.rows, points[i], c);
        if (problem.max_points) set(features.token(voxel), i, c, value);
        sum += value;
      }
      if (!problem.max_points) set(features.token(voxel), 0, c, sum / static_cast<double>(count));
    }
  }
  return voxels;
}

}  // namespace gatherops::sparse
