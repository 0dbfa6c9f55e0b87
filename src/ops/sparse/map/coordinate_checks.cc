#include "ops/sparse/map/coordinate_checks.h"

#include <string_view>
#include <vector>

#include "core/parallel.h"
#include "cuda/queue.h"

namespace gatherops::sparse {
namespace {

template <class T>
Box copy_and_measure_as(const Context& context, const TensorView& from, const Tensor& to) {
  const Index rows = from.shape()[0];
  const Index columns = from.shape()[1];
  const int threads = useful_threads(context, 8.0 * static_cast<double>(rows * columns));
  std::vector<Box> boxes(threads);
  parallel_ranges(
      context, threads, rows, task_size(4096, rows, threads), [&](int worker, Range range) {
        for (int column = 0; column < columns; ++column) {
          const T* const source = static_cast<const T*>(from.data()) + column * from.strides()[1];
          T* const target = data_of<T>(to) + column;
          Extent extent;
          for (Index row = range.begin; row < range.end; ++row) {
            const T value = target[row * columns] = source[row * from.strides()[0]];
            extent.include({.low = value, .high = value});
          }
          boxes[worker][column].include(extent);
        }
      });
  for (const Box& box : boxes) {
    for (int column = 0; column < columns; ++column) boxes[0][column].include(box[column]);
  }
  return boxes[0];
}

/// `size` picks the grid of the inputs or of the outputs.
void check_inside(const Checker& check, const Context& context, const MapProblem& problem,
                  std::string_view name, const Tensor& copy, Index Axis::* size, const Box& box) {
  bool inside = true;
  for (int column = 0; column < problem.columns; ++column) {
    inside &= problem.axes[column].holds(box[column], problem.axes[column].*size);
  }
  if (inside) return;
  const Tensor coords = check.on_gpu() ? cuda::on_host(context, copy) : copy;
  for (Index row = 0; row < coords.shape()[0]; ++row) {
    for (int column = 0; column < problem.columns; ++column) {
      const Index value = coordinate_at(coords, row, column);
      const Axis& axis = problem.axes[column];
      if (axis.holds({value, value}, axis.*size)) continue;
      if (!axis.bounded) {
        check.fail(name, " must be below ", axis.*size, " in magnitude, got ", value, " in row ",
                   row);
      }
      if (column == 0) {
        check.fail(name, " must hold batch indices from 0 to 2^60, got ", value, " in row ", row);
      }
      check.fail(name, " must lie inside the grid, got ", value, " in row ", row,
                 " on spatial axis ", column - 1, ", whose size is ", axis.*size);
    }
  }
}

void check_outputs_fit(const Checker& check, const MapProblem& problem, const Axis& axis,
                       Extent inputs) {
  if (problem.coords.dtype() != DType::kInt32 || problem.submanifold) return;
  const Extent fine = axis.fine_extent(inputs, false, problem.transposed);
  const Index first = problem.transposed ? fine.low : (fine.low + axis.padding) / axis.stride;
  const Index last = problem.transposed ? fine.high : (inputs.high + axis.padding) / axis.stride;
  if ((axis.bounded ? std::min(last, axis.out_size - 1) : last) > kMaxRows) {
    check.fail_dtype("coords must be int64 to hold outputs up to ", last, ", got int32");
  }
  if (!axis.bounded && first < -kMaxRows - 1) {
    check.fail_dtype("coords must be int64 to hold outputs down to ", first, ", got int32");
  }
}

}  // namespace

Box copy_and_measure(const Context& context, const TensorView& from, const Tensor& to) {
  if (from.empty()) return {};
  return from.dtype() == DType::kInt32 ? copy_and_measure_as<std::int32_t>(context, from, to)
                                       : copy_and_measure_as<Index>(context, from, to);
}

KeyLayout checked_layout(const Checker& check, const Context& context, const MapProblem& problem,
                         const Box& box) {
  check_inside(check, context, problem, "coords", problem.coords, &Axis::in_size, box);
  Box fine;
  for (int column = 0; column < problem.columns; ++column) {
    const Axis& axis = problem.axes[column];
    check_outputs_fit(check, problem, axis, box[column]);
    fine[column] = axis.fine_extent(box[column], problem.submanifold, problem.transposed);
  }
  return KeyLayout({fine.begin(), fine.begin() + problem.columns});
}

KeyLayout checked_layout(const Checker& check, const Context& context, const OntoProblem& problem,
                         const OntoBoxes& boxes) {
  check_inside(check, context, problem, "coords", problem.coords, &Axis::in_size, boxes[0]);
  check_inside(check, context, problem, "out_coords", problem.out_coords, &Axis::out_size,
               boxes[1]);
  for (const auto [low, high] : boxes[2]) {
    if (low < -kMaxSetting || high > kMaxSetting) {
      check.fail("offsets must be at most 2^29 in magnitude, got ",
                 low < -kMaxSetting ? low : high);
    }
  }
  return joint_layout(problem.axes, problem.columns, problem.transposed, boxes);
}

}  // namespace gatherops::sparse
