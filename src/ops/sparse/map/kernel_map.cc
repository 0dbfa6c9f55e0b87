// The front end of kernel_map: checks the arguments, and hands them to a chooser.

#include <algorithm>
#include <optional>
#include <vector>

#include "core/new_tensor.h"
#include "core/views.h"
#include "cuda/runtime.h"
#include "frontend/dispatcher.h"
#include "ops/sparse/map/coordinate_checks.h"
#include "ops/sparse/map/cpu/choose.h"
#include "ops/sparse/map/cuda/choose.h"
#include "ops/sparse/map_checks.h"

namespace gatherops::sparse {
namespace {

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

/// On an unbounded grid, `shape` only counts the axes.
std::array<Axis, kMaxColumns> check_axes(const Checker& check, const Dims& shape, bool bounded,
                                         const Dims& kernel_size, const KernelMapOptions& options) {
  const Dims stride = per_axis(check, "stride", options.stride, shape, 1);
  const Dims padding = per_axis(check, "padding", options.padding, shape, 0);
  const Dims dilation = per_axis(check, "dilation", options.dilation, shape, 1);
  const Dims extra = per_axis(check, "output_padding", options.output_padding, shape, 0);

  std::array<Axis, kMaxColumns> axes{
      Axis{.in_size = kMaxSize, .out_size = kMaxSize, .bounded = bounded}};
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
    axis = {shape[i], 0, kernel_size[i], stride[i], padding[i], dilation[i], bounded};
    if (options.submanifold) centre_window(check, axis, options);
    if (!bounded) {
      axis.in_size = options.transposed ? kMaxSize / axis.stride : kMaxSize;
      axis.out_size = options.transposed ? kMaxSize : kMaxSize / axis.stride;
      continue;
    }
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

/// Returns the number of columns.
int check_coords(Checker& check, const TensorView& coords, const Dims& spatial_shape) {
  check.input({"coords", coords});
  check.index({"coords", coords});
  if (spatial_shape.size() > kMaxAxes) {
    check.fail("spatial_shape must have 1 to ", kMaxAxes, " axes, got ", spatial_shape);
  }
  check.rank({"coords", coords}, 2, "[N, 1 + ndim]");
  const Index columns = spatial_shape.size() > 0 ? 1 + spatial_shape.size() : coords.shape()[1];
  check.shape({"coords", coords}, {coords.shape()[0], columns}, "[N, 1 + ndim]");
  if (columns < 2 || columns > kMaxColumns) {
    check.fail("coords must have shape [N, 1 + ndim] with 1 to ", kMaxAxes, " axes, got ",
               coords.shape());
  }
  check_row_count(check, "coords", coords.shape()[0]);
  return static_cast<int>(columns);
}

void check_given_outputs(Checker& check, const TensorView& coords, const TensorView& out_coords,
                         const KernelMapOptions& options) {
  const Argument given{"out_coords", out_coords};
  check.input(given);
  check.rank(given, 2, "[Nout, 1 + ndim]");
  check.like(given, {"coords", coords}, {out_coords.shape()[0], coords.shape()[1]},
             "[Nout, 1 + ndim]");
  check_row_count(check, "out_coords", out_coords.shape()[0]);
  if (options.submanifold) check.fail("submanifold must be false with out_coords, got true");
  if (options.keep_repeats) check.fail("keep_repeats must be false with out_coords, got true");
}

/// Returns the map's kernel size.
Dims check_offsets(Checker& check, const TensorView& offsets, int columns,
                   const KernelMapOptions& options) {
  const Argument given{"offsets", offsets};
  check.input(given);
  check.index(given);
  check.rank(given, 2, "[K, ndim]");
  check.shape(given, {offsets.shape()[0], columns - 1}, "[K, ndim]");
  if (!options.out_coords) check.fail("offsets must come with out_coords");
  const auto all_are = [](const Dims& values, Index wanted) {
    return std::ranges::count(values, wanted) == values.size();
  };
  if (!all_are(options.kernel_size, 1) || !all_are(options.padding, 0) ||
      !all_are(options.dilation, 1)) {
    check.fail("kernel_size, padding and dilation must be left out with offsets, got ",
               options.kernel_size, ", ", options.padding, " and ", options.dilation);
  }
  return {offsets.shape()[0]};
}

Tensor room_for(const Checker& check, const Context& context, Dispatcher& dispatcher,
                const TensorView& view) {
  return check.on_gpu() ? dispatcher.queue().result(view.dtype(), view.shape())
                        : new_tensor(context, view.dtype(), view.shape());
}

/// The pairs that the host has found for a GPU. Waits for the stream.
FoundPairs on_device(cuda::Queue& queue, FoundPairs found) {
  const auto upload = [&](Tensor& tensor) {
    const Tensor copy = queue.result(tensor.dtype(), tensor.shape());
    cuda::copy_and_wait(copy.data(), tensor.data(),
                        element_count(tensor.shape()) * size_of(tensor.dtype()),
                        queue.context().stream);
    tensor = copy;
  };
  for (Tensor* tensor :
       {&found.tap_starts, &found.in_order, &found.in_positions, &found.out_positions})
    upload(*tensor);
  if (found.out_coords) upload(*found.out_coords);
  if (found.out_order) upload(*found.out_order);
  return found;
}

FoundPairs find_reached(const Checker& check, const Context& context, Dispatcher& dispatcher,
                        MapProblem problem, const TensorView& coords, bool is_sorted) {
  const auto check_box = [&](const Box& box) {
    problem.layout = checked_layout(check, context, problem, box);
  };
  if (check.on_gpu()) {
    FoundPairs found = dispatcher.run(
        kCudaMap, {problem, coords, check_box, is_sorted && !check.reads_indices(context)});
    if (problem.layout.fits()) return found;
    problem.coords = cuda::on_host(context, problem.coords);
    return on_device(dispatcher.queue(), map_wide(context, problem, {}));
  }
  if (problem.rows() > 0) check_box(copy_and_measure(context, coords, problem.coords));
  return dispatcher.run(kCpuMap, problem);
}

FoundPairs find_onto(const Checker& check, const Context& context, Dispatcher& dispatcher,
                     const MapProblem& inputs, const TensorView& coords,
                     const TensorView& out_coords, const std::optional<TensorView>& offsets) {
  const bool is_same = out_coords.data() == coords.data() && out_coords.shape() == coords.shape() &&
                       out_coords.strides() == coords.strides();
  OntoProblem problem{inputs,
                      is_same ? inputs.coords : room_for(check, context, dispatcher, out_coords)};
  if (offsets) problem.offsets = room_for(check, context, dispatcher, *offsets);
  const auto check_boxes = [&](const OntoBoxes& boxes) {
    problem.layout = checked_layout(check, context, problem, boxes);
  };
  if (check.on_gpu()) {
    FoundPairs found =
        dispatcher.run(kCudaMapOnto, {problem, {coords, out_coords, offsets}, check_boxes});
    if (problem.layout.fits()) return found;
    problem.coords = cuda::on_host(context, problem.coords);
    problem.out_coords = cuda::on_host(context, problem.out_coords);
    if (problem.offsets) problem.offsets = cuda::on_host(context, *problem.offsets);
    return on_device(dispatcher.queue(), map_onto_wide(context, problem, {}));
  }
  OntoBoxes boxes{copy_and_measure(context, coords, problem.coords)};
  boxes[1] = is_same ? boxes[0] : copy_and_measure(context, out_coords, problem.out_coords);
  if (offsets && problem.offsets) boxes[2] = copy_and_measure(context, *offsets, *problem.offsets);
  check_boxes(boxes);
  return dispatcher.run(kCpuMapOnto, problem);
}

KernelMap build_map(const Context& context, const TensorView& coords, const Dims& spatial_shape,
                    const KernelMapOptions& options, bool is_sorted) {
  Checker check("kernel_map");
  const int columns = check_coords(check, coords, spatial_shape);
  if (options.out_coords) check_given_outputs(check, coords, *options.out_coords, options);
  const bool bounded = spatial_shape.size() > 0;
  const Dims ones = Dims(std::vector<Index>(columns - 1, 1));
  const Dims window =
      options.offsets ? ones : per_axis(check, "kernel_size", options.kernel_size, ones, 1);
  const Dims kernel_size =
      options.offsets ? check_offsets(check, *options.offsets, columns, options) : window;
  check_kernel_size(check, kernel_size);
  const auto axes = check_axes(check, bounded ? spatial_shape : ones, bounded, window, options);
  Dispatcher dispatcher(check, context);
  if (check.on_gpu()) {
    const Index rows = options.out_coords.value_or(coords).shape()[0];
    check_gpu_items(check, "rows times taps", rows * element_count(kernel_size));
  }

  const MapProblem problem{.coords = room_for(check, context, dispatcher, coords),
                           .columns = columns,
                           .axes = axes,
                           .kernel_size = kernel_size,
                           .submanifold = options.submanifold,
                           .transposed = options.transposed,
                           .keep_repeats = options.keep_repeats};
  const FoundPairs found =
      options.out_coords ? find_onto(check, context, dispatcher, problem, coords,
                                     *options.out_coords, options.offsets)
                         : find_reached(check, context, dispatcher, problem, coords, is_sorted);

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

}  // namespace

KernelMap kernel_map(const Context& context, const TensorView& coords, const Dims& spatial_shape,
                     const KernelMapOptions& options) {
  return build_map(context, coords, spatial_shape, options, false);
}

KernelMap map_of_sorted_sites(const Context& context, const TensorView& coords,
                              const Dims& spatial_shape, const KernelMapOptions& options) {
  return build_map(context, coords, spatial_shape, options, true);
}

void KernelMap::release_after(const Context& context) && {
  const cuda::ReleaseAfter ordered(context.stream);
  data_.reset();
}

}  // namespace gatherops::sparse
