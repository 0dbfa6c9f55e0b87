#include "ops/sparse/voxelize/call.h"

#include <algorithm>

#include "core/element.h"
#include "core/new_tensor.h"

namespace gatherops::sparse {

std::optional<VoxelProblem::Cell> VoxelProblem::cell_of(Index point) const {
  Cell cell{};
  for (int i = 0; i < 3; ++i) {
    const double at = get(rows, point, i);
    cell[i] =
        points.dtype() == DType::kFloat64 ? axes[i].cell(at) : axes[i].cell(static_cast<float>(at));
    if (cell[i] < 0) return std::nullopt;
  }
  return cell;
}

KeyLayout VoxelCall::layout() const {
  std::array<Extent, 3> grid;
  for (int i = 0; i < 3; ++i) grid[i] = {.low = 0, .high = axes[i].cells - 1};
  return KeyLayout(grid);
}

Voxels VoxelCall::new_voxels(Index voxels,
                             const std::function<Tensor(DType, const Dims&)>& make) const {
  const Dims shape =
      max_points ? Dims{voxels, *max_points, points.shape()[1]} : Dims{voxels, points.shape()[1]};
  return {.features = make(points.dtype(), shape),
          .coords = make(DType::kInt32, {voxels, 3}),
          .counts = make(DType::kInt32, {voxels}),
          .point_to_voxel = make(DType::kInt64, {points.shape()[0]})};
}

Voxels VoxelProblem::new_host_voxels(const Context& context, Index voxels) const {
  Voxels result = new_voxels(
      voxels, [&](DType dtype, const Dims& shape) { return new_tensor(context, dtype, shape); });
  if (max_points) {
    std::fill_n(data_of<std::byte>(result.features),
                checked_bytes(points.dtype(), result.features.shape()), std::byte{0});
  }
  return result;
}

}  // namespace gatherops::sparse
