// The front end of voxelize: checks the arguments, builds a VoxelProblem and picks the back end.

#include <bit>
#include <cmath>

#include "core/element.h"
#include "core/new_tensor.h"
#include "core/token_rows.h"
#include "ops/sparse/call.h"
#include "ops/sparse/map_checks.h"
#include "ops/sparse/voxel_call.h"

namespace gatherops::sparse {
namespace {

std::array<GridAxis, 3> check_grid(const Checker& check, const VoxelizeOptions& options) {
  constexpr double kLargest = std::numeric_limits<float>::max();
  constexpr double kSmallest = std::numeric_limits<float>::min();
  std::array<GridAxis, 3> axes{};
  int bits = 0;
  for (int i = 0; i < 3; ++i) {
    const char name = "xyz"[i];
    const double size = options.voxel_size[i];
    const double low = options.point_range[i];
    const double high = options.point_range[i + 3];
    if (!(size >= kSmallest && size <= kLargest)) {
      check.fail("voxel_size must be positive and finite, got ", size, " for ", name);
    }
    if (!(low >= -kLargest && low < high && high <= kLargest)) {
      check.fail("point_range must be finite and ascending, got ", low, " to ", high, " for ",
                 name);
    }
    const double cells = std::round((high - low) / size);
    if (cells < 1 || cells > kMaxRows) {
      check.fail("point_range must span 1 to 2^31 - 1 voxels, got ", cells, " for ", name);
    }
    axes[i] = {.low = low, .high = high, .size = size, .cells = static_cast<Index>(cells)};
    bits += std::bit_width(static_cast<std::uint64_t>(cells) - 1);
  }
  if (bits > kMaxKeyBits) {
    check.fail("the grid's sides must take at most ", kMaxKeyBits, " bits together, got ",
               Dims{axes[0].cells, axes[1].cells, axes[2].cells});
  }
  return axes;
}

}  // namespace

std::optional<VoxelProblem::Cell> VoxelProblem::cell_of(Index point) const {
  Cell cell{};
  for (int i = 0; i < 3; ++i) {
    const double at = get(points, point, i);
    cell[i] =
        points.dtype == DType::kFloat64 ? axes[i].cell(at) : axes[i].cell(static_cast<float>(at));
    if (cell[i] < 0) return std::nullopt;
  }
  return cell;
}

KeyLayout VoxelProblem::layout() const {
  std::array<Extent, 3> grid;
  for (int i = 0; i < 3; ++i) grid[i] = {.low = 0, .high = axes[i].cells - 1};
  return KeyLayout(grid);
}

Voxels VoxelProblem::new_voxels(Index voxels,
                                const std::function<Tensor(DType, const Dims&)>& make) const {
  const Dims shape =
      max_points ? Dims{voxels, *max_points, points.columns} : Dims{voxels, points.columns};
  return {.features = make(points.dtype, shape),
          .coords = make(DType::kInt32, {voxels, 3}),
          .counts = make(DType::kInt32, {voxels}),
          .point_to_voxel = make(DType::kInt64, {count})};
}

Voxels VoxelProblem::new_voxels(const Context& context, Index voxels) const {
  Voxels result = new_voxels(
      voxels, [&](DType dtype, const Dims& shape) { return new_tensor(context, dtype, shape); });
  if (max_points) {
    std::fill_n(data_of<std::byte>(result.features),
                checked_bytes(points.dtype, result.features.shape()), std::byte{0});
  }
  return result;
}

Voxels voxelize(const Context& context, const TensorView& points, const VoxelizeOptions& options) {
  Checker check("voxelize");
  check.input({"points", points});
  check.floating({"points", points});
  if (points.rank() != 2 || points.shape()[1] < 3) {
    check.fail("points must have shape [N, 3 or more], got ", points.shape());
  }
  check_row_count(check, "points", points.shape()[0]);
  if (const Index most = options.max_points.value_or(1); most < 1 || most > kMaxRows) {
    check.fail("max_points must be from 1 to 2^31 - 1, got ", most);
  }
  const Index max_voxels = options.max_voxels.value_or(kMaxRows);
  if (max_voxels < 0) check.fail("max_voxels must not be negative, got ", max_voxels);

  const TokenRows rows(points);
  const VoxelProblem problem{.count = points.shape()[0],
                             .points = rows.token(0),
                             .axes = check_grid(check, options),
                             .max_points = options.max_points,
                             .max_voxels = max_voxels};
  const CpuBackend backend = check.cpu_backend(context);
  if (check.on_gpu()) {
    check_gpu_items(check, "points", points.shape()[0]);
    cuda::Queue queue(context, check.device());
    return cuda_voxels(queue, problem, points);
  }
  return (backend == CpuBackend::kReference ? reference_voxels : cpu_voxels)(context, problem);
}

}  // namespace gatherops::sparse
