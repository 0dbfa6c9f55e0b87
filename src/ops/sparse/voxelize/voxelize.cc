// The front end of voxelize: checks the arguments, and hands them to a chooser.

#include <bit>
#include <cmath>

#include "frontend/dispatcher.h"
#include "ops/sparse/map_checks.h"
#include "ops/sparse/voxelize/cpu/choose.h"
#include "ops/sparse/voxelize/cuda/choose.h"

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

  const VoxelCall call{points, check_grid(check, options), options.max_points, max_voxels};
  if (check.on_gpu()) check_gpu_items(check, "points", points.shape()[0]);
  Dispatcher dispatcher(check, context);
  if (check.on_gpu()) return dispatcher.run(kCudaVoxelize, call);
  return dispatcher.run(kCpuVoxelize, VoxelProblem(call));
}

}  // namespace gatherops::sparse
