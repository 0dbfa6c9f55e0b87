// Deformable attention's calls and choosers.

#include "frontend/kernel_list.h"
#include "frontend/op_def.h"
#include "gatherops/deform_attn.h"
#include "ops/deform_attn/cpu/choose.h"
#include "ops/deform_attn/cuda/choose.h"
#include "registry/operators.h"

namespace gatherops {
namespace {

/// Each table comes as a tensor or as a flat list, as it was given: converting would cost a host
/// sync one way, and a copy to the device the other.
struct LevelTables {
  explicit LevelTables(const Frame& frame)
      : shape_list(frame.optional<Frame::Integers>("shape_list")),
        start_list(frame.optional<Frame::Integers>("start_list")),
        points(frame.optional<Frame::Integers>("points_per_level")),
        shapes(shape_list ? TensorView(shape_list->data(), {std::ssize(*shape_list) / 2, 2})
                          : TensorView(frame.tensor("spatial_shapes"))),
        starts(frame.optional_tensor("level_start_index")) {
    if (start_list) starts = TensorView(start_list->data(), {std::ssize(*start_list)});
  }

  [[nodiscard]] DeformAttnOptions plain_options(const Frame& frame) const {
    return {starts, points,
            frame.flag("discrete") ? SamplingMode::kDiscrete : SamplingMode::kBilinear};
  }

  [[nodiscard]] FusedDeformAttnOptions fused_options(const Frame& frame) const {
    return {starts, points, frame.get<double>("box_scale")};
  }

  std::optional<Frame::Integers> shape_list;
  std::optional<Frame::Integers> start_list;
  std::optional<Frame::Integers> points;
  TensorView shapes;
  std::optional<TensorView> starts;
};

MutableTensorView sampled_output(Frame& frame, std::string_view points) {
  const TensorView value = frame.tensor("value");
  return frame.result("output", {size_at(value, 0), size_at(frame.tensor(points), 1),
                                 size_at(value, 2) * size_at(value, 3)});
}

/// The gradient of the `index`th differentiable argument. A result has the name of its argument.
std::optional<MutableTensorView> gradient_of(Frame& frame, int index, std::string_view name) {
  if (frame.get<Frame::Integers>("wanted").at(index) == 0) return std::nullopt;
  return frame.result(name, frame.tensor(name).shape());
}

void run_deform_attn(const Context& context, Frame& frame) {
  const LevelTables levels(frame);
  deform_attn(context, frame.tensor("value"), levels.shapes, frame.tensor("sampling_locations"),
              frame.tensor("attention_weights"), sampled_output(frame, "sampling_locations"),
              levels.plain_options(frame));
}

void run_deform_attn_backward(const Context& context, Frame& frame) {
  const LevelTables levels(frame);
  deform_attn_backward(context, frame.tensor("value"), levels.shapes,
                       frame.tensor("sampling_locations"), frame.tensor("attention_weights"),
                       frame.tensor("grad_output"),
                       {gradient_of(frame, 0, "value"), gradient_of(frame, 1, "sampling_locations"),
                        gradient_of(frame, 2, "attention_weights")},
                       levels.plain_options(frame));
}

void run_fused(const Context& context, Frame& frame) {
  const LevelTables levels(frame);
  fused_deform_attn(context, frame.tensor("value"), levels.shapes, frame.tensor("reference_points"),
                    frame.tensor("offsets"), frame.tensor("logits"),
                    sampled_output(frame, "offsets"), levels.fused_options(frame));
}

void run_fused_backward(const Context& context, Frame& frame) {
  const LevelTables levels(frame);
  fused_deform_attn_backward(
      context, frame.tensor("value"), levels.shapes, frame.tensor("reference_points"),
      frame.tensor("offsets"), frame.tensor("logits"), frame.tensor("grad_output"),
      {gradient_of(frame, 0, "value"), gradient_of(frame, 1, "reference_points"),
       gradient_of(frame, 2, "offsets"), gradient_of(frame, 3, "logits")},
      levels.fused_options(frame));
}

}  // namespace

std::vector<OpDef> deform_attn_calls() {
  using namespace param;  // NOLINT(google-build-using-namespace)
  const Parameters levels{tensor("spatial_shapes").optional().on_host(),
                          tensor("level_start_index").optional().on_host(),
                          integers("shape_list").optional().symbolic(),
                          integers("start_list").optional().symbolic(),
                          integers("points_per_level").optional().symbolic()};
  const Parameters plain =
      Parameters{tensor("value"), tensor("sampling_locations"), tensor("attention_weights")} +
      levels + Parameters{flag("discrete")};
  const Parameters fused =
      Parameters{tensor("value"), tensor("reference_points"), tensor("offsets"), tensor("logits")} +
      levels + Parameters{real("box_scale")};
  return {
      {"deform_attn", plain, {{"output"}}, run_deform_attn, "DeformAttn"},
      {.name = "deform_attn_backward",
       .parameters = Parameters{tensor("grad_output"), flags("wanted", 3)} + plain,
       .results = {{"value"}, {"sampling_locations"}, {"attention_weights"}},
       .run = run_deform_attn_backward,
       .may_use_atomics = true},
      {"fused_deform_attn", fused, {{"output"}}, run_fused, "FusedDeformAttn"},
      {.name = "fused_deform_attn_backward",
       .parameters = Parameters{tensor("grad_output"), flags("wanted", 4)} + fused,
       .results = {{"value"}, {"reference_points"}, {"offsets"}, {"logits"}},
       .run = run_fused_backward,
       .may_use_atomics = true},
  };
}

void deform_attn_kernels(KernelList& list) {
  list.add("deform_attn", deform::kCpuForward, deform::kCudaForward);
  list.add("deform_attn_backward", deform::kCpuBackward, deform::kCudaBackward);
}

}  // namespace gatherops
