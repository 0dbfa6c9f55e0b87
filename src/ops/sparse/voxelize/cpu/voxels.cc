// One pass over a hash table numbers the voxels as they are first seen, and each point within its
// voxel. It and the sums for a mean stay on one thread, as both go in the points' order.

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>
#include <span>

#include "core/config.h"
#include "core/element.h"
#include "core/new_tensor.h"
#include "core/parallel.h"
#include "core/scratch.h"
#include "ops/sparse/voxelize/call.h"

namespace gatherops::sparse {
namespace {

constexpr Index kPerTask = 2048;
constexpr Key kDropped = -1;

// The compiler's own vectors: x, y and z fill only four lanes, which every target has.
using FourFloats = float __attribute__((vector_size(16)));
using FourInts = std::int32_t __attribute__((vector_size(16)));

bool has_plain_floats(const VoxelProblem& problem) {
  return problem.rows.dtype == DType::kFloat32 && problem.rows.column_bytes == nullptr;
}

/// GridAxis::cell, for three axes at once.
void find_float_keys(const VoxelProblem& problem, Range points, Key* keys) {
  FourFloats low{};
  FourFloats high{};
  FourFloats size{1, 1, 1, 1};
  FourFloats cells{};
  for (int i = 0; i < 3; ++i) {
    const GridAxis& axis = problem.axes[i];
    low[i] = static_cast<float>(axis.low);
    high[i] = static_cast<float>(axis.high);
    size[i] = static_cast<float>(axis.size);
    cells[i] = static_cast<float>(axis.cells);
    if (static_cast<Index>(cells[i]) < axis.cells) cells[i] = std::nextafter(cells[i], INFINITY);
  }
  const KeyLayout layout = problem.layout();
  const Rows rows = problem.rows;
  for (Index point = points.begin; point < points.end; ++point) {
    const auto* const xyz = reinterpret_cast<const float*>(rows.data + point * rows.row_bytes);
    const FourFloats at{xyz[0], xyz[1], xyz[2], 0};
    const FourFloats steps = (at - low) / size;
    const FourInts inside = (at >= low) & (at < high) & (steps < cells);
    const FourInts cell = __builtin_convertvector(inside ? steps : FourFloats{}, FourInts);
    const Key key = layout.step(0, cell[0]) + layout.step(1, cell[1]) + cell[2];
    keys[point] = key | ~Key{inside[0] & inside[1] & inside[2]};
  }
}

void find_keys(const VoxelProblem& problem, Range points, Key* keys) {
  if (has_plain_floats(problem)) return find_float_keys(problem, points, keys);
  const KeyLayout layout = problem.layout();
  for (Index point = points.begin; point < points.end; ++point) {
    const auto cell = problem.cell_of(point);
    keys[point] = cell ? 0 : kDropped;
    for (int i = 0; i < 3 && cell; ++i) keys[point] += layout.part(i, (*cell)[i]);
  }
}

struct Membership {
  Row voxel;  ///< -1 for a point that is dropped.
  Row rank;   ///< Among its voxel's points.
};

/// Returns how many voxels there are. Leaves their keys at the start of `keys`, and their numbers
/// of points in `counts`.
Index number_voxels(const Context& context, std::span<Key> keys, Membership* members, Row* counts) {
  constexpr Index kPointsAhead = 16;
  const int bits = std::bit_width(keys.size() + keys.size() / 2 + 1);
  const std::uint64_t last_slot = (std::uint64_t{1} << bits) - 1;
  const Scratch<std::uint32_t> table(context, Index{1} << bits, ~0U);
  const auto first_slot = [bits](Key key) {
    return static_cast<std::uint64_t>(key) * 0x9E3779B97F4A7C15 >> (64 - bits);
  };
  const Index points = std::ssize(keys);
  std::uint32_t found = 0;
  for (Index point = 0; point < points; ++point) {
    __builtin_prefetch(&table.data()[first_slot(keys[std::min(point + kPointsAhead, points - 1)])]);
    const Key key = keys[point];
    if (key == kDropped) {
      members[point] = {.voxel = -1, .rank = 0};
      continue;
    }
    // A free slot then names a voxel with this key, so that being new takes no branch.
    keys[found] = key;
    counts[found] = 0;
    std::uint64_t slot = first_slot(key);
    const auto voxel_at = [&] { return std::min(table.data()[slot], found); };
    while (keys[voxel_at()] != key) slot = (slot + 1) & last_slot;
    const std::uint32_t voxel = table.data()[slot] = voxel_at();
    members[point] = {.voxel = static_cast<Row>(voxel), .rank = counts[voxel]++};
    found += static_cast<std::uint32_t>(voxel == found);
  }
  return found;
}

/// Returns each voxel's sum of each column.
Scratch<double> add_points(const Context& context, const VoxelProblem& problem,
                           const Membership* members, Index voxels) {
  const Rows rows = problem.rows;
  // Minus zero, which no addition changes the sign of. A spare row takes the dropped points.
  Scratch<double> sums(context, (voxels + 1) * rows.columns, -0.0);
  const auto add_each = [&](const auto& element) {
    for (Index point = 0, count = problem.count; point < count; ++point) {
      const auto voxel = std::min<Index>(static_cast<std::uint32_t>(members[point].voxel), voxels);
      double* const sum = &sums[voxel * rows.columns];
      Index c = 0;
      for (; c + 4 <= rows.columns; c += 4) {
        for (Index i = c; i < c + 4; ++i) sum[i] += element(point, i);
      }
      for (; c < rows.columns; ++c) sum[c] += element(point, c);
    }
  };
  if (has_plain_floats(problem)) {
    add_each([&](Index point, Index c) {
      return reinterpret_cast<const float*>(rows.data + point * rows.row_bytes)[c];
    });
  } else {
    add_each([&](Index point, Index c) { return get(rows, point, c); });
  }
  return sums;
}

void write_means(const double* sums, const Row* counts, Range voxels, const MutableRows to) {
  for (Index voxel = voxels.begin; voxel < voxels.end; ++voxel) {
    const double* const sum = sums + voxel * to.columns;
    const double count = counts[voxel];
    if (to.dtype == DType::kFloat32) {
      auto* const means = reinterpret_cast<float*>(to.data) + voxel * to.columns;
      for (Index c = 0; c < to.columns; ++c) means[c] = static_cast<float>(sum[c] / count);
    } else {
      for (Index c = 0; c < to.columns; ++c) set(to, voxel, c, sum[c] / count);
    }
  }
}

void copy_to_slots(const Rows from, const Membership* members, Range points, Index voxels,
                   Index slots, const MutableRows to) {
  // Most scans have four floats a point, which then take one instruction.
  const bool is_one_vector = from.column_bytes == nullptr && to.row_bytes == sizeof(FourFloats);
  for (Index point = points.begin; point < points.end; ++point) {
    const auto [voxel, rank] = members[point];
    if (voxel < 0 || voxel >= voxels || rank >= slots) continue;
    const MutableRows slot = to.from_row(voxel * slots + rank);
    if (is_one_vector) {
      std::memcpy(slot.data, from.data + point * from.row_bytes, sizeof(FourFloats));
    } else {
      copy_columns(from.from_row(point), slot, 0, {0, from.columns});
    }
  }
}

}  // namespace

Voxels voxelize_hash(const Context& context, const VoxelProblem& problem,
                     const Config& /*config*/) {
  const Index points = problem.count;
  const int threads = useful_threads(context, 32.0 * static_cast<double>(points));
  const Index step = task_size(kPerTask);
  const Scratch<Key> keys(context, points);
  parallel_ranges(context, threads, points, step,
                  [&](int, Range range) { find_keys(problem, range, keys.data()); });
  const Scratch<Membership> members(context, points);
  const Scratch<Row> totals(context, points);
  const Index count = std::min(
      problem.max_voxels,
      number_voxels(context, std::span(keys.data(), points), members.data(), totals.data()));

  Voxels voxels = problem.new_voxels(
      count, [&](DType dtype, const Dims& shape) { return new_tensor(context, dtype, shape); });
  const Rows rows = problem.rows;
  const Index slots = problem.max_points.value_or(kMaxRows);
  const MutableRows features{data_of<std::byte>(voxels.features), rows.dtype,
                             rows.columns * size_of(rows.dtype), rows.columns, nullptr};
  const Scratch<double> sums = problem.max_points
                                   ? Scratch<double>(context, 0)
                                   : add_points(context, problem, members.data(), count);
  parallel_ranges(context, threads, count, step, [&](int, Range range) {
    const KeyLayout layout = problem.layout();
    auto* const counts = data_of<Row>(voxels.counts);
    auto* const coords = data_of<Row>(voxels.coords);
    for (Index voxel = range.begin; voxel < range.end; ++voxel) {
      counts[voxel] = static_cast<Row>(std::min<Index>(totals[voxel], slots));
      for (int i = 0; i < 3; ++i)
        coords[3 * voxel + i] = static_cast<Row>(layout.coordinate(keys[voxel], i));
    }
    if (!problem.max_points) return write_means(sums.data(), counts, range, features);
    std::memset(features.at(range.begin * slots, 0), 0, range.size() * slots * features.row_bytes);
  });
  parallel_ranges(context, threads, points, step, [&](int, Range range) {
    auto* const point_to_voxel = data_of<Index>(voxels.point_to_voxel);
    for (Index point = range.begin; point < range.end; ++point)
      point_to_voxel[point] = members[point].voxel < count ? members[point].voxel : -1;
    if (problem.max_points) copy_to_slots(rows, members.data(), range, count, slots, features);
  });
  return voxels;
}

}  // namespace gatherops::sparse
