// A stable sort by cell brings each voxel's points together, in their own order.

#include <span>

#include "core/config.h"
#include "core/element.h"
#include "core/new_tensor.h"
#include "core/radix_sort.h"
#include "core/token_rows.h"
#include "ops/sparse/keys.h"
#include "ops/sparse/voxelize/call.h"

namespace gatherops::sparse {
namespace {

constexpr Index kPerTask = 2048;
constexpr Key kDropped = -1;

void write_features(const VoxelProblem& problem, std::span<const KeyedRow> members,
                    const MutableRows& to) {
  const Rows& points = problem.rows;
  if (problem.max_points || members.size() == 1) {
    for (Index i = 0; i < std::ssize(members); ++i) {
      copy_columns(points.from_row(members[i].row), to.from_row(i), 0, {0, points.columns});
    }
    return;
  }
  for (Index c = 0; c < points.columns; ++c) {
    double sum = 0;
    for (const KeyedRow& member : members) sum += get(points, member.row, c);
    set(to, 0, c, sum / static_cast<double>(members.size()));
  }
}

}  // namespace

Voxels voxelize_sort(const Context& context, const VoxelProblem& problem,
                     const Config& /*config*/) {
  const KeyLayout layout = problem.layout();
  const int threads = useful_threads(context, 32.0 * static_cast<double>(problem.count));
  const Scratch<KeyedRow> keyed(context, problem.count);
  parallel_ranges(context, threads, problem.count, task_size(kPerTask), [&](int, Range range) {
    for (Index point = range.begin; point < range.end; ++point) {
      const auto cell = problem.cell_of(point);
      keyed[point] = {.key = cell ? 0 : kDropped, .row = point};
      for (int i = 0; i < 3 && cell; ++i) keyed[point].key += layout.part(i, (*cell)[i]);
    }
  });
  const auto dropped = [](const KeyedRow& point) { return point.key == kDropped; };
  const std::span kept(keyed.data(),
                       std::remove_if(keyed.data(), keyed.data() + problem.count, dropped));
  radix_sort(context, kept, layout.bits(), [](const KeyedRow& point) { return point.key; });

  // Where each voxel begins in `kept`: at first under its first point's number, then under its own.
  const Scratch<Row> starts(context, problem.count, -1);
  for (Index i = 0; i < std::ssize(kept); ++i) {
    const bool is_first = i == 0 || kept[i].key != kept[i - 1].key;
    starts[kept[i].row] = is_first ? static_cast<Row>(i) : -1;
  }
  Index found = 0;
  for (Index point = 0; point < problem.count; ++point) {
    const Row start = starts[found] = starts[point];
    found += Index{start >= 0};
  }

  const Index count = std::min(found, problem.max_voxels);
  Voxels voxels = problem.new_host_voxels(context, count);
  auto* const point_to_voxel = data_of<Index>(voxels.point_to_voxel);
  std::fill_n(point_to_voxel, problem.count, -1);
  const MutableTokenRows features(voxels.features, problem.max_points ? 1 : 0);
  parallel_ranges(context, threads, count, task_size(kPerTask), [&](int, Range range) {
    for (Index voxel = range.begin; voxel < range.end; ++voxel) {
      const Index start = starts[voxel];
      const Key key = kept[start].key;
      Index end = start;
      while (end < std::ssize(kept) && kept[end].key == key)
        point_to_voxel[kept[end++].row] = voxel;
      const Index held = std::min(end - start, problem.max_points.value_or(kMaxRows));
      data_of<Row>(voxels.counts)[voxel] = static_cast<Row>(held);
      for (int i = 0; i < 3; ++i) {
        data_of<Row>(voxels.coords)[3 * voxel + i] = static_cast<Row>(layout.coordinate(key, i));
      }
      write_features(problem, kept.subspan(start, held), features.token(voxel));
    }
  });
  return voxels;
}

}  // namespace gatherops::sparse
