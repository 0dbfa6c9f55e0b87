// The front end of kernel_map: checks the arguments, and hands them to a chooser.

#include <optional>
#include <vector>

#include "core/new_tensor.h"
#include "core/parallel.h"
#include "core/views.h"
#include "frontend/dispatcher.h"
#include "ops/sparse/cpu/choose.h"
#include "ops/sparse/cuda/choose.h"
#include "ops/sparse/map_checks.h"

namespace gatherops::sparse {
namespace {

// With these, no sum or product of a window's numbers overflows.
constexpr Index kMaxSetting = Index{1} << 29;
constexpr Index kMaxSize = Index{1} << 60;

Dims per_axis(const Checker& check, std::string_view name, const Dims& values, const Dims& shape,
              Index least) {
  if (values.size() != 1 && values.size() != shape.size()) {
    check.fail(name, " must hold one value or ", shape.size(), ", got ", values);
  }
  Dims each = shape;
  for (int axis = 0; axis < shape.size(); ++axis) {
    each[axis] = values[values.size() == 1 ? 0 : axis];
    if (each[axis] < least || each[axis] > kMaxSetting) {
      check.fail(name, " must be from ", least, " to 2^29, got ", values);
    }
  }
  return each;
}

void centre_window(const Checker& check, Axis& axis, const KernelMapOptions& options) {
  if (options.transposed) check.fail("transposed must be false for a submanifold map, got true");
  if (axis.kernel % 2 == 0) {
    check.fail("kernel_size must be odd for a submanifold map, got ", options.kernel_size);
  }
  if (axis.stride != 1) check.fail("stride must be 1 for a submanifold map, got ", options.stride);
  if (axis.padding != 0 && axis.padding != axis.reach() / 2) {
    check.fail("padding must be left at 0, or centre the kernel, for a submanifold map, got ",
               options.padding);
  }
  axis.padding = axis.reach() / 2;
}

Index output_size(const Axis& axis, Index output_padding, bool transposed) {
  if (!transposed) {
    const Index room = axis.in_size + 2 * axis.padding - axis.reach() - 1;
    return room < 0 ? 0 : room / axis.stride + 1;
  }
  const Index more = axis.reach() - 2 * axis.padding + output_padding + 1;
  return checked_mul_add(axis.in_size - 1, axis.stride, more).value_or(kMaxSize + 1);
}

std::array<Axis, kMaxColumns> check_axes(const Checker& check, const Dims& shape,
                                         const Dims& kernel_size, const KernelMapOptions& options) {
  const Dims stride = per_axis(check, "stride", options.stride, shape, 1);
  const Dims padding = per_axis(check, "padding", options.padding, shape, 0);
  const Dims dilation = per_axis(check, "dilation", options.dilation, shape, 1);
  const Dims extra = per_axis(check, "output_padding", options.output_padding, shape, 0);

  std::array<Axis, kMaxColumns> axes{Axis{.in_size = kMaxSize, .out_size = kMaxSize}};
  for (int i = 0; i < shape.size(); ++i) {
    if (shape[i] < 1 || shape[i] > kMaxSize) {
      check.fail("spatial_shape must hold sizes from 1 to 2^60, got ", shape);
    }
    if (extra[i] >= (options.transposed ? std::max(stride[i], dilation[i]) : 1)) {
      check.fail("output_padding must be ",
                 options.transposed ? "below the stride or the dilation" : "0 unless transposed",
                 ", got ", options.output_padding);
    }
    Axis& axis = axes[i + 1];
    axis = {shape[i], 0, kernel_size[i], stride[i], padding[i], dilation[i]};
    if (options.submanifold) centre_window(check, axis, options);
    axis.out_size = output_size(axis, extra[i], options.transposed);
    if (axis.out_size < 1 || axis.out_size > kMaxSize) {
      check.fail("the window must leave spatial axis ", i, " from 1 to 2^60 outputs, got ",
                 axis.out_size < 1 ? "no output" : "more", " from size ", shape[i],
                 ", kernel_size ", axis.kernel, ", stride ", axis.stride, ", padding ",
                 axis.padding, " and dilation ", axis.dilation);
    }
  }
  return axes;
}

template <class T>
Box copy_and_measure(const Context& context, const TensorView& from, const Tensor& to) {
  const Index rows = from.shape()[0];
  const Index columns = from.shape()[1];
  const int threads = useful_threads(context, 4.0 * static_cast<double>(rows * columns));
  std::vector<Box> boxes(threads);
  parallel_ranges(context, threads, rows, task_size(4096), [&](int worker, Range range) {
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

void check_inside(const Checker& check, const Context& context, MapProblem problem,
                  const Box& box) {
  bool inside = true;
  for (int column = 0; column < problem.columns; ++column) {
    inside &= box[column].low >= 0 && box[column].high < problem.axes[column].in_size;
  }
  if (inside) return;
  if (check.on_gpu()) problem.coords = cuda::on_host(context, problem.coords);
  for (Index row = 0; row < problem.rows(); ++row) {
    for (int column = 0; column < problem.columns; ++column) {
      const Index value = problem.coord(row, column);
      const Index size = problem.axes[column].in_size;
      if (value >= 0 && value < size) continue;
      if (column == 0) {
        check.fail("coords must hold batch indices from 0 to 2^60, got ", value, " in row ", row);
      }
      check.fail("coords must lie inside the grid, got ", value, " in row ", row,
                 " on spatial axis ", column - 1, ", whose size is ", size);
    }
  }
}

KeyLayout layout_for(const Checker& check, const MapProblem& problem, Box box) {
  Dims spans = Dims(std::vector<Index>(problem.columns));
  for (int column = 0; column < problem.columns; ++column) {
    const Axis& axis = problem.axes[column];
    const auto [low, high] = box[column];
    spans[column] = high - low + 1;
    const Index last_output =
        problem.transposed ? axis.origin(high) + axis.reach() : (high + axis.padding) / axis.stride;
    if (problem.coords.dtype() == DType::kInt32 && !problem.submanifold &&
        std::min(last_output, axis.out_size - 1) > kMaxRows) {
      check.fail_dtype("coords must be int64 to hold outputs up to ", last_output, ", got int32");
    }
    box[column] = axis.fine_extent(box[column], problem.submanifold, problem.transposed);
  }
  const KeyLayout layout({box.begin(), box.begin() + problem.columns});
  if (layout.bits() > kMaxKeyBits) {
    check.fail("coords must span a box whose sides, with the window, take at most ", kMaxKeyBits,
               " bits together, got ", layout.bits(), " bits for sides ", spans);
  }
  return layout;
}

}  // namespace

KernelMap kernel_map(const Context& context, const TensorView& coords, const Dims& spatial_shape,
                     const KernelMapOptions& options) {
  Checker check("kernel_map");
  check.input({"coords", coords});
  check.index({"coords", coords});
  if (spatial_shape.size() < 1 || spatial_shape.size() > kMaxAxes) {
    check.fail("spatial_shape must have 1 to ", kMaxAxes, " axes, got ", spatial_shape);
  }
  const int columns = 1 + spatial_shape.size();
  check.rank({"coords", coords}, 2, "[N, 1 + ndim]");
  check.shape({"coords", coords}, {coords.shape()[0], columns}, "[N, 1 + ndim]");
  check_row_count(check, "coords", coords.shape()[0]);
  const Dims kernel_size = per_axis(check, "kernel_size", options.kernel_size, spatial_shape, 1);
  check_kernel_size(check, kernel_size);
  const auto axes = check_axes(check, spatial_shape, kernel_size, options);
  Dispatcher dispatcher(check, context);
  if (check.on_gpu()) {
    check_gpu_items(check, "rows times taps", coords.shape()[0] * element_count(kernel_size));
  }

  MapProblem problem{.coords = check.on_gpu()
                                   ? dispatcher.queue().result(coords.dtype(), coords.shape())
                                   : new_tensor(context, coords.dtype(), coords.shape()),
                     .columns = columns,
                     .axes = axes,
                     .kernel_size = kernel_size,
                     .submanifold = options.submanifold,
                     .transposed = options.transposed};
  const auto check_box = [&](const Box& box) {
    check_inside(check, context, problem, box);
    problem.layout = layout_for(check, problem, box);
  };
  if (!check.on_gpu() && problem.rows() > 0) {
    check_box(coords.dtype() == DType::kInt32
                  ? copy_and_measure<std::int32_t>(context, coords, problem.coords)
                  : copy_and_measure<Index>(context, coords, problem.coords));
  }
  const FoundPairs found = check.on_gpu() ? dispatcher.run(kCudaMap, {problem, coords, check_box})
                                          : dispatcher.run(kCpuMap, problem);

  Dims out_shape = spatial_shape;
  for (int axis = 0; axis < out_shape.size(); ++axis) out_shape[axis] = axes[axis + 1].out_size;
  return MapData::wrap(
      {.kernel_size = kernel_size,
       .tap_starts = found.tap_starts,
       .inputs = {found.in_order, found.in_positions, found.out_positions, problem.coords,
                  spatial_shape},
       .outputs = {found.out_order.value_or(found.in_order), found.out_positions,
                   found.in_positions, found.out_coords.value_or(problem.coords), out_shape}});
}

}  // namespace gatherops::sparse
