#include "call.h"

namespace gatherops::c_api {
namespace {

DeformAttnOptions options_of(const Call& call, const gatherops_deform_attn_args& args) {
  return {GATHEROPS_OPTIONAL(args.level_start_index),
          call.list("args.points_per_level", args.points_per_level),
          args.discrete != 0 ? SamplingMode::kDiscrete : SamplingMode::kBilinear};
}

FusedDeformAttnOptions options_of(const Call& call, const gatherops_fused_deform_attn_args& args) {
  return {GATHEROPS_OPTIONAL(args.level_start_index),
          call.list("args.points_per_level", args.points_per_level),
          value_at(args.box_scale).value_or(FusedDeformAttnOptions{}.box_scale)};
}

}  // namespace
}  // namespace gatherops::c_api

// NOLINTBEGIN(google-build-using-namespace): C has no namespaces.
using namespace gatherops;
using namespace gatherops::c_api;
// NOLINTEND(google-build-using-namespace)

gatherops_status gatherops_deform_attn(const gatherops_context* context,
                                       const gatherops_deform_attn_args* given) {
  return guarded(__func__, context, [&](const Call& call) {
    const auto args = call.read("args", given);
    deform_attn(call.context(), GATHEROPS_TENSOR(args.value), GATHEROPS_TENSOR(args.spatial_shapes),
                GATHEROPS_TENSOR(args.sampling_locations), GATHEROPS_TENSOR(args.attention_weights),
                GATHEROPS_TENSOR(args.output), options_of(call, args));
  });
}

gatherops_status gatherops_deform_attn_backward(
    const gatherops_context* context, const gatherops_deform_attn_args* given,
    const gatherops_deform_attn_gradients* given_gradients) {
  return guarded(__func__, context, [&](const Call& call) {
    const auto args = call.read("args", given);
    const auto gradients = call.read("gradients", given_gradients);
    deform_attn_backward(
        call.context(), GATHEROPS_TENSOR(args.value), GATHEROPS_TENSOR(args.spatial_shapes),
        GATHEROPS_TENSOR(args.sampling_locations), GATHEROPS_TENSOR(args.attention_weights),
        GATHEROPS_TENSOR(gradients.output),
        {GATHEROPS_OPTIONAL(gradients.value), GATHEROPS_OPTIONAL(gradients.sampling_locations),
         GATHEROPS_OPTIONAL(gradients.attention_weights)},
        options_of(call, args));
  });
}

gatherops_status gatherops_fused_deform_attn(const gatherops_context* context,
                                             const gatherops_fused_deform_attn_args* given) {
  return guarded(__func__, context, [&](const Call& call) {
    const auto args = call.read("args", given);
    fused_deform_attn(
        call.context(), GATHEROPS_TENSOR(args.value), GATHEROPS_TENSOR(args.spatial_shapes),
        GATHEROPS_TENSOR(args.reference_points), GATHEROPS_TENSOR(args.offsets),
        GATHEROPS_TENSOR(args.logits), GATHEROPS_TENSOR(args.output), options_of(call, args));
  });
}

gatherops_status gatherops_fused_deform_attn_backward(
    const gatherops_context* context, const gatherops_fused_deform_attn_args* given,
    const gatherops_fused_deform_attn_gradients* given_gradients) {
  return guarded(__func__, context, [&](const Call& call) {
    const auto args = call.read("args", given);
    const auto gradients = call.read("gradients", given_gradients);
    fused_deform_attn_backward(
        call.context(), GATHEROPS_TENSOR(args.value), GATHEROPS_TENSOR(args.spatial_shapes),
        GATHEROPS_TENSOR(args.reference_points), GATHEROPS_TENSOR(args.offsets),
        GATHEROPS_TENSOR(args.logits), GATHEROPS_TENSOR(gradients.output),
        {GATHEROPS_OPTIONAL(gradients.value), GATHEROPS_OPTIONAL(gradients.reference_points),
         GATHEROPS_OPTIONAL(gradients.offsets), GATHEROPS_OPTIONAL(gradients.logits)},
        options_of(call, args));
  });
}
