// The front end: checks the arguments once, and hands them to a chooser.

#include "gatherops/deform_attn.h"

#include <algorithm>
#include <optional>
#include <vector>

#include "core/element.h"
#include "frontend/dispatcher.h"
#include "ops/deform_attn/cpu/choose.h"
#include "ops/deform_attn/cuda/choose.h"

namespace gatherops {
namespace deform {
namespace {

struct Inputs {
  Argument value;
  Argument shapes;
  Argument locations;
  Argument weights;

  Inputs(const TensorView& value_view, const TensorView& shapes_view,
         const TensorView& locations_view, const TensorView& weights_view)
      : value{.name = "value", .view = value_view},
        shapes{.name = "spatial_shapes", .view = shapes_view},
        locations{.name = "sampling_locations", .view = locations_view},
        weights{.name = "attention_weights", .view = weights_view} {}
};

void check_dtypes(const Checker& check, const Inputs& inputs) {
  check.floating(inputs.value);
  check.index(inputs.shapes);
  check.same_or_float32(inputs.locations, inputs.value);
  check.same_or_float32(inputs.weights, inputs.value);
}

/// Returns K.
Index check_shapes(const Checker& check, const Inputs& inputs, bool flat_points) {
  check.rank(inputs.value, 4, "[B, S, M, D]");
  check.rank(inputs.shapes, 2, "[L, 2]");
  const Index levels = inputs.shapes.view.shape()[0];
  check.shape(inputs.shapes, {levels, 2}, "[L, 2]");

  const Index batch = inputs.value.view.shape()[0];
  const Index heads = inputs.value.view.shape()[2];
  const Dims& given = inputs.locations.view.shape();
  if (flat_points) {
    check.rank(inputs.locations, 5, "[B, Q, M, sum(points_per_level), 2]");
    check.shape(inputs.locations, {batch, given[1], heads, given[3], 2}, "[B, Q, M, sum, 2]");
    check.shape(inputs.weights, {batch, given[1], heads, given[3]}, "[B, Q, M, sum]");
    return given[3];
  }
  check.rank(inputs.locations, 6, "[B, Q, M, L, P, 2] unless points_per_level is given");
  check.shape(inputs.locations, {batch, given[1], heads, levels, given[4], 2},
              "[B, Q, M, L, P, 2]");
  check.shape(inputs.weights, {batch, given[1], heads, levels, given[4]}, "[B, Q, M, L, P]");
  return levels * given[4];
}

/// Reads each level's size and first pixel, and checks them against S.
std::vector<Level> read_levels(const Checker& check, const TensorView& shapes,
                               const std::optional<TensorView>& starts, Index pixels) {
  std::vector<Level> levels(shapes.shape()[0]);
  Index end = 0;
  for (Index i = 0; i < std::ssize(levels); ++i) {
    Level& level = levels[i];
    level.height = load_index(shapes, i * shapes.strides()[0]);
    level.width = load_index(shapes, i * shapes.strides()[0] + shapes.strides()[1]);
    level.first_pixel = starts ? load_index(*starts, i * starts->strides()[0]) : end;
    if (level.height < 0 || level.width < 0) {
      check.fail("spatial_shapes must not be negative, got (", level.height, ", ", level.width,
                 ") for level ", i);
    }
    end = checked_mul_add(level.height, level.width, level.first_pixel).value_or(-1);
    if (level.first_pixel < 0 || end < 0 || end > pixels) {
      check.fail(starts ? "spatial_shapes and level_start_index" : "spatial_shapes",
                 " must keep each level within the S = ", pixels, " pixels of value, got (",
                 level.height, ", ", level.width, ") from pixel ", level.first_pixel, " for level ",
                 i);
    }
  }
  if (!starts && end != pixels) {
    check.fail("spatial_shapes must cover the S = ", pixels, " pixels of value, got ", end);
  }
  return levels;
}

/// Where each level's points end among the K.
std::vector<Index> check_points(const Checker& check, Index levels, Index points,
                                const std::optional<std::vector<Index>>& points_per_level) {
  if (points_per_level && std::ssize(*points_per_level) != levels) {
    check.fail("points_per_level must have one count for each of the L = ", levels, " levels, got ",
               points_per_level->size());
  }
  std::vector<Index> ends(levels);
  Index assigned = 0;
  for (Index i = 0; i < levels; ++i) {
    const Index count = points_per_level ? (*points_per_level)[i] : points / levels;
    if (count < 0 || count > points) {
      check.fail("points_per_level must hold counts from 0 to the ", points,
                 " points of sampling_locations, got ", count, " for level ", i);
    }
    ends[i] = assigned = std::min(assigned + count, Index{1} << 62);
  }
  if (assigned != points) {
    check.fail("points_per_level must add up to the ", points,
               " points of sampling_locations, got ", assigned);
  }
  return ends;
}

/// Checks all but the values in the level tables.
Call check_arguments(Checker& check, const Inputs& inputs, const DeformAttnOptions& options) {
  for (const Argument& input : {inputs.value, inputs.locations, inputs.weights}) check.input(input);
  check.table(inputs.shapes);
  check_dtypes(check, inputs);
  const Index points = check_shapes(check, inputs, options.points_per_level.has_value());
  const Index levels = inputs.shapes.view.shape()[0];
  if (options.level_start_index) {
    const Argument starts{.name = "level_start_index", .view = *options.level_start_index};
    check.table(starts);
    check.index(starts);
    check.shape(starts, {levels}, "[L]");
  }
  if (options.mode != SamplingMode::kBilinear && options.mode != SamplingMode::kDiscrete) {
    check.fail("mode must be bilinear or discrete, got ", static_cast<int>(options.mode));
  }
  const Index pixels = inputs.value.view.shape()[1];
  if (check.on_gpu() && (levels > kMaxCudaLevels || std::max(pixels, points) > kMaxCudaCount)) {
    check.fail("a GPU call must have at most ", kMaxCudaLevels,
               " levels, and 2^30 pixels and points, got ", levels, ", ", pixels, " and ", points);
  }
  return {.value = inputs.value.view,
          .shapes = inputs.shapes.view,
          .starts = options.level_start_index,
          .locations = inputs.locations.view,
          .weights = inputs.weights.view,
          .point_ends = check_points(check, levels, points, options.points_per_level),
          .mode = options.mode};
}

/// Nothing if that would need a wait for the GPU, which the context does not ask for.
std::vector<Level> check_levels(const Checker& check, const Context& context, const Call& call) {
  const auto on_gpu = [](const TensorView& table) {
    return table.device().type == DeviceType::kCuda;
  };
  const auto& starts = call.starts;
  if (!check.reads_indices(context) && (on_gpu(call.shapes) || (starts && on_gpu(*starts))))
    return {};
  const Tensor shapes = cuda::on_host(context, call.shapes);
  const Index pixels = call.value.shape()[1];
  if (!starts) return read_levels(check, shapes, std::nullopt, pixels);
  return read_levels(check, shapes, cuda::on_host(context, *starts), pixels);
}

Problem make_problem(const Call& call, std::vector<Level> levels) {
  for (Index i = 0; i < std::ssize(levels); ++i) {
    levels[i].first_point = i > 0 ? call.point_ends[i - 1] : 0;
    levels[i].points = call.point_ends[i] - levels[i].first_point;
  }
  const Dims& value = call.value.shape();
  return {.batch = value[0],
          .pixels = value[1],
          .heads = value[2],
          .channels = value[3],
          .queries = call.locations.shape()[1],
          .points = call.points(),
          .levels = std::move(levels),
          .mode = call.mode,
          .value = HeadRows(call.value),
          .locations = HeadRows(call.locations),
          .weights = HeadRows(call.weights)};
}

/// Checks the output or its gradient, [B, Q, M * D], and returns it as [B, Q, M, D].
template <class Void>
BasicTensorView<Void> split_heads(const Checker& check, std::string_view name,
                                  const BasicTensorView<Void>& view, const Inputs& inputs) {
  Dims shape = inputs.value.view.shape();
  shape[1] = inputs.locations.view.shape()[1];
  check.like({name, view}, inputs.value, {shape[0], shape[1], shape[2] * shape[3]},
             "[B, Q, M * D]");
  const Dims& strides = view.strides();
  const Index head_stride = shape[2] > 1 ? strides[2] * shape[3] : 0;
  return {view.data(),
          view.dtype(),
          shape,
          {strides[0], strides[1], head_stride, strides[2]},
          view.device()};
}

}  // namespace
}  // namespace deform

void deform_attn(const Context& context, const TensorView& value, const TensorView& spatial_shapes,
                 const TensorView& sampling_locations, const TensorView& attention_weights,
                 const MutableTensorView& output, const DeformAttnOptions& options) {
  Checker check("deform_attn");
  const deform::Inputs inputs(value, spatial_shapes, sampling_locations, attention_weights);
  const deform::Call call = check_arguments(check, inputs, options);
  std::vector<deform::Level> levels = deform::check_levels(check, context, call);
  check.output({.name = "output", .view = output});
  const MutableTensorView by_head = split_heads(check, "output", output, inputs);
  Dispatcher dispatcher(check, context);

  if (output.empty()) return;
  if (check.on_gpu()) return dispatcher.run(deform::kCudaForward, {call, by_head});
  dispatcher.run(deform::kCpuForward,
                 {deform::make_problem(call, std::move(levels)), MutableHeadRows(by_head)});
}

void deform_attn_backward(const Context& context, const TensorView& value,
                          const TensorView& spatial_shapes, const TensorView& sampling_locations,
                          const TensorView& attention_weights, const TensorView& grad_output,
                          const DeformAttnGradients& gradients, const DeformAttnOptions& options) {
  Checker check("deform_attn_backward");
  const deform::Inputs inputs(value, spatial_shapes, sampling_locations, attention_weights);
  const deform::Call call = check_arguments(check, inputs, options);
  std::vector<deform::Level> levels = deform::check_levels(check, context, call);
  check.input({.name = "grad_output", .view = grad_output});
  const TensorView incoming = split_heads(check, "grad_output", grad_output, inputs);
  const DeformAttnGradients wanted{
      check.gradient("gradients.value", gradients.value, inputs.value, inputs.value.view.shape()),
      check.gradient("gradients.sampling_locations", gradients.sampling_locations, inputs.locations,
                     inputs.locations.view.shape()),
      check.gradient("gradients.attention_weights", gradients.attention_weights, inputs.weights,
                     inputs.weights.view.shape())};
  Dispatcher dispatcher(check, context);

  if (!wanted.value && !wanted.sampling_locations && !wanted.attention_weights) return;
  if (check.on_gpu()) {
    return dispatcher.run(deform::kCudaBackward, {call, incoming, wanted, context.deterministic});
  }
  using Wanted = std::optional<MutableHeadRows>;
  dispatcher.run(deform::kCpuBackward, {deform::make_problem(call, std::move(levels)),
                                        HeadRows(incoming),
                                        {Wanted(wanted.value), Wanted(wanted.sampling_locations),
                                         Wanted(wanted.attention_weights)}});
}

}  // namespace gatherops
