// A stable sort by cell brings each voxel's points together, in their own order. A scan over the
// voxels' first points then numbers them as they were first seen.

#include "core/new_tensor.h"
#include "cuda/for_each.h"
#include "cuda/sort.h"
#include "ops/sparse/cuda/pairs.h"
#include "ops/sparse/voxelize/cuda/choose.h"

namespace gatherops::sparse {

/// Waits for the stream once.
Voxels voxelize_cuda(Queue& queue, const VoxelCall& call, const Config& /*config*/) {
  const TensorView& points = call.points;
  const Index count = points.shape()[0];
  const Index columns = points.shape()[1];
  const View<2> from = points;
  const std::array<GridAxis, 3> axes = call.axes;
  const KeyLayout layout = call.layout();
  const Key dropped = Key{1} << layout.bits();

  const Keyed items{queue.scratch<Index>(count), queue.scratch<Index>(count)};
  for_each(queue, count, [=] __device__(Index point) {
    Key key = 0;
    for (int i = 0; i < 3 && key != dropped; ++i) {
      const auto at = from.get<double>(point, i);
      const Row cell =
          from.dtype == DType::kFloat64 ? axes[i].cell(at) : axes[i].cell(static_cast<float>(at));
      key = cell < 0 ? dropped : key + layout.part(i, cell);
    }
    items.keys[point] = key;
    items.values[point] = point;
  });
  const Keyed sorted = sort_by_key(queue, items, count, layout.bits() + 1);
  auto* const numbers = queue.zeros<Index>(count + 1);
  for_each(queue, count, [=] __device__(Index i) {
    if (sorted.keys[i] != dropped && (i == 0 || sorted.keys[i] != sorted.keys[i - 1]))
      numbers[sorted.values[i]] = 1;
  });
  exclusive_sum(queue, numbers, count + 1);
  Index found = 0;
  copy_and_wait(&found, numbers + count, sizeof(found), queue.context().stream);

  const Index kept = std::min(found, call.max_voxels);
  Voxels voxels = call.new_voxels(
      kept, [&](DType dtype, const Dims& shape) { return queue.result(dtype, shape); });
  const Index slots = call.max_points.value_or(0);
  if (slots > 0)
    fill(voxels.features.data(), 0, checked_bytes(points.dtype(), voxels.features.shape()),
         queue.context().stream);
  void* const features = voxels.features.data();
  auto* const coords = data_of<Row>(voxels.coords);
  auto* const counts = data_of<Row>(voxels.counts);
  auto* const point_to_voxel = data_of<Index>(voxels.point_to_voxel);
  for_each(queue, count * columns, [=] __device__(Index element) {
    const Index i = element / columns;
    const Index column = element % columns;
    const Key key = sorted.keys[i];
    const Index first = first_at_least(sorted.keys, {0, i}, key);
    const Index voxel = key == dropped ? kept : numbers[sorted.values[first]];
    if (column == 0) point_to_voxel[sorted.values[i]] = voxel < kept ? voxel : -1;
    if (voxel >= kept) return;
    if (i - first < slots) {
      store_number(features, from.dtype, (voxel * slots + i - first) * columns + column,
                   from.get<double>(sorted.values[i], column));
    }
    if (i > first) return;
    const Index members = first_at_least(sorted.keys, {i, count}, key + 1) - i;
    if (column < 3)
      coords[3 * voxel + column] =
          static_cast<Row>(layout.coordinate(key, static_cast<int>(column)));
    if (column == 0)
      counts[voxel] = static_cast<Row>(slots > 0 && slots < members ? slots : members);
    if (slots > 0) return;
    double sum = 0;
    for (Index j = i; j < i + members; ++j) sum += from.get<double>(sorted.values[j], column);
    store_number(features, from.dtype, voxel * columns + column,
                 sum / static_cast<double>(members));
  });
  return voxels;
}

}  // namespace gatherops::sparse
