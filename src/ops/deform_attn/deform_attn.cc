// The front end: checks the arguments once, and hands them to a chooser.

#include "gatherops/deform_attn.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <optional>
#include <vector>

#include "core/element.h"
#include "core/views.h"
#include "frontend/dispatcher.h"
#include "ops/deform_attn/cpu/choose.h"
#include "ops/deform_attn/cuda/choose.h"

namespace gatherops {
namespace deform {
namespace {

/// A call's tensors under their names. The fused call's offsets and logits are the last two.
struct Inputs {
  Argument value;
  Argument shapes;
  Argument locations;
  Argument weights;
  const TensorView* references = nullptr;
  double box_scale = 0;
};

void check_dtypes(const Checker& check, const Inputs& inputs) {
  check.floating(inputs.value);
  check.index(inputs.shapes);
  if (inputs.references == nullptr) {
    check.same_or_float32(inputs.locations, inputs.value);
    check.same_or_float32(inputs.weights, inputs.value);
    return;
  }
  for (const Argument& points :
       {{"reference_points", *inputs.references}, inputs.locations, inputs.weights}) {
    check.floating(points);
    if (points.view.dtype() == DType::kFloat64) check.same_or_float32(points, inputs.value);
  }
}

void check_references(const Checker& check, const Inputs& inputs, Index levels) {
  const Dims& offsets = inputs.locations.view.shape();
  const Dims& shape = inputs.references->shape();
  if (shape.size() != 4 || shape[0] != offsets[0] || shape[1] != offsets[1] ||
      (shape[2] != levels && shape[2] != 1) || (shape[3] != 2 && shape[3] != 4)) {
    check.fail("reference_points must have shape [B, Q, L or 1, 2 or 4], with B, Q and L = ",
               Dims{offsets[0], offsets[1], levels}, ", got ", shape);
  }
  if (!(std::abs(inputs.box_scale) <= std::numeric_limits<float>::max())) {
    check.fail("box_scale must be finite, got ", inputs.box_scale);
  }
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
std::vector<Index> check_points(const Checker& check, std::string_view name, Index levels,
                                Index points,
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
      check.fail("points_per_level must hold counts from 0 to the ", points, " points of ", name,
                 ", got ", count, " for level ", i);
    }
    ends[i] = assigned = std::min(assigned + count, Index{1} << 62);
  }
  if (assigned != points) {
    check.fail("points_per_level must add up to the ", points, " points of ", name, ", got ",
               assigned);
  }
  return ends;
}

/// Checks all but the values in the level tables.
Call check_arguments(Checker& check, const Inputs& inputs, const DeformAttnOptions& options) {
  for (const Argument& input : {inputs.value, inputs.locations, inputs.weights}) check.input(input);
  if (inputs.references != nullptr) check.input({"reference_points", *inputs.references});
  check.table(inputs.shapes);
  check_dtypes(check, inputs);
  const Index points = check_shapes(check, inputs, options.points_per_level.has_value());
  const Index levels = inputs.shapes.view.shape()[0];
  if (inputs.references != nullptr) check_references(check, inputs, levels);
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
  return {
      .value = inputs.value.view,
      .shapes = inputs.shapes.view,
      .starts = options.level_start_index,
      .locations = inputs.locations.view,
      .weights = inputs.weights.view,
      .point_ends =
          check_points(check, inputs.locations.name, levels, points, options.points_per_level),
      .mode = options.mode,
      .references = inputs.references != nullptr ? std::optional(*inputs.references) : std::nullopt,
      .box_scale = inputs.box_scale};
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
  std::optional<References> references;
  if (call.references) {
    references = {HeadRows(with_unit_axis(*call.references, 2)), call.references->shape()[2],
                  call.references->shape()[3], call.box_scale};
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
          .weights = HeadRows(call.weights),
          .references = std::move(references)};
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

void forward(Checker& check, const Context& context, const Inputs& inputs,
             const DeformAttnOptions& options, const MutableTensorView& output) {
  const Call call = check_arguments(check, inputs, options);
  std::vector<Level> levels = check_levels(check, context, call);
  check.output({.name = "output", .view = output});
  const MutableTensorView by_head = split_heads(check, "output", output, inputs);
  Dispatcher dispatcher(check, context);

  if (output.empty()) return;
  if (check.on_gpu()) return dispatcher.run(kCudaForward, {call, by_head});
  dispatcher.run(kCpuForward, {make_problem(call, std::move(levels)), MutableHeadRows(by_head)});
}

/// The gradients of the locations and weights travel as `offsets` and `logits`.
void backward(Checker& check, const Context& context, const Inputs& inputs,
              const DeformAttnOptions& options, const TensorView& grad_output,
              const FusedDeformAttnGradients& gradients) {
  const Call call = check_arguments(check, inputs, options);
  std::vector<Level> levels = check_levels(check, context, call);
  check.input({.name = "grad_output", .view = grad_output});
  const TensorView incoming = split_heads(check, "grad_output", grad_output, inputs);
  const auto admit = [&](std::string_view name, const std::optional<MutableTensorView>& gradient,
                         const Argument& input) {
    return check.gradient(name, gradient, input, input.view.shape());
  };
  const bool fused = call.references.has_value();
  const DeformAttnGradients wanted{
      admit("gradients.value", gradients.value, inputs.value),
      admit(fused ? "gradients.offsets" : "gradients.sampling_locations", gradients.offsets,
            inputs.locations),
      admit(fused ? "gradients.logits" : "gradients.attention_weights", gradients.logits,
            inputs.weights)};
  const auto references = call.references
                              ? admit("gradients.reference_points", gradients.reference_points,
                                      {"reference_points", *call.references})
                              : std::nullopt;
  Dispatcher dispatcher(check, context);

  if (!wanted.value && !wanted.sampling_locations && !wanted.attention_weights && !references)
    return;
  if (check.on_gpu()) {
    return dispatcher.run(kCudaBackward,
                          {call, incoming, wanted, context.deterministic, references});
  }
  using Wanted = std::optional<MutableHeadRows>;
  dispatcher.run(
      kCpuBackward,
      {make_problem(call, std::move(levels)),
       HeadRows(incoming),
       {Wanted(wanted.value), Wanted(wanted.sampling_locations), Wanted(wanted.attention_weights),
        references ? Wanted(with_unit_axis(*references, 2)) : std::nullopt}});
}

Inputs plain_inputs(const TensorView& value, const TensorView& shapes, const TensorView& locations,
                    const TensorView& weights) {
  return {{"value", value},
          {"spatial_shapes", shapes},
          {"sampling_locations", locations},
          {"attention_weights", weights}};
}

Inputs fused_inputs(const TensorView& value, const TensorView& shapes, const TensorView& references,
                    const TensorView& offsets, const TensorView& logits, double box_scale) {
  return {{"value", value},     {"spatial_shapes", shapes},
          {"offsets", offsets}, {"logits", logits},
          &references,          box_scale};
}

}  // namespace
}  // namespace deform

void deform_attn(const Context& context, const TensorView& value, const TensorView& spatial_shapes,
                 const TensorView& sampling_locations, const TensorView& attention_weights,
                 const MutableTensorView& output, const DeformAttnOptions& options) {
  Checker check("deform_attn");
  deform::forward(
      check, context,
      deform::plain_inputs(value, spatial_shapes, sampling_locations, attention_weights), options,
      output);
}

void deform_attn_backward(const Context& context, const TensorView& value,
                          const TensorView& spatial_shapes, const TensorView& sampling_locations,
                          const TensorView& attention_weights, const TensorView& grad_output,
                          const DeformAttnGradients& gradients, const DeformAttnOptions& options) {
  Checker check("deform_attn_backward");
  deform::backward(
      check, context,
      deform::plain_inputs(value, spatial_shapes, sampling_locations, attention_weights), options,
      grad_output,
      {.value = gradients.value,
       .offsets = gradients.sampling_locations,
       .logits = gradients.attention_weights});
}

void fused_deform_attn(const Context& context, const TensorView& value,
                       const TensorView& spatial_shapes, const TensorView& reference_points,
                       const TensorView& offsets, const TensorView& logits,
                       const MutableTensorView& output, const FusedDeformAttnOptions& options) {
  Checker check("fused_deform_attn");
  deform::forward(check, context,
                  deform::fused_inputs(value, spatial_shapes, reference_points, offsets, logits,
                                       options.box_scale),
                  {options.level_start_index, options.points_per_level}, output);
}

void fused_deform_attn_backward(const Context& context, const TensorView& value,
                                const TensorView& spatial_shapes,
                                const TensorView& reference_points, const TensorView& offsets,
                                const TensorView& logits, const TensorView& grad_output,
                                const FusedDeformAttnGradients& gradients,
                                const FusedDeformAttnOptions& options) {
  Checker check("fused_deform_attn_backward");
  deform::backward(check, context,
                   deform::fused_inputs(value, spatial_shapes, reference_points, offsets, logits,
                                        options.box_scale),
                   {options.level_start_index, options.points_per_level}, grad_output, gradients);
}

}  // namespace gatherops
