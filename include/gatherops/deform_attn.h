#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "gatherops/context.h"
#include "gatherops/tensor.h"

// Multi-scale deformable attention (Zhu et al., Deformable DETR, ICLR 2021).
// B batch, S pixels of all levels, M heads, D channels, Q queries, L levels, P points a level.

#pragma GCC visibility push(default)
namespace gatherops {

enum class SamplingMode : std::uint8_t {
  /// Interpolates around pixel x * W - 0.5. A corner outside the map adds nothing.
  kBilinear,
  /// Reads pixel clamp(trunc(x * W + 0.5)). The location gradient is zero.
  kDiscrete,
};

struct DeformAttnOptions {
  /// [L], int32 or int64: each level's first pixel. Without it the levels lie one after another
  /// and must fill S exactly.
  std::optional<TensorView> level_start_index{};
  /// L counts. With them, locations are [B, Q, M, sum, 2] and weights [B, Q, M, sum].
  std::optional<std::vector<std::int64_t>> points_per_level{};
  SamplingMode mode = SamplingMode::kBilinear;
};

/// Sums each query's weighted samples of `value`. A point whose location is not finite adds
/// nothing. Throws Error on bad arguments.
///
/// @param value               [B, S, M, D], any floating dtype
/// @param spatial_shapes      [L, 2], int32 or int64: each level's (H, W)
/// @param sampling_locations  [B, Q, M, L, P, 2]: (x, y), with the map in 0..1; value's dtype, or
///                            float32 beside 16-bit values
/// @param attention_weights   [B, Q, M, L, P], used as given; dtype as for the locations
/// @param output              [B, Q, M * D], value's dtype
void deform_attn(const Context& context, const TensorView& value, const TensorView& spatial_shapes,
                 const TensorView& sampling_locations, const TensorView& attention_weights,
                 const MutableTensorView& output, const DeformAttnOptions& options = {});

/// The gradients to compute. Each has its input's shape and dtype, and is overwritten.
struct DeformAttnGradients {
  std::optional<MutableTensorView> value{};
  std::optional<MutableTensorView> sampling_locations{};
  std::optional<MutableTensorView> attention_weights{};
};

/// The backward pass of deform_attn. `grad_output` has the output's shape and dtype.
void deform_attn_backward(const Context& context, const TensorView& value,
                          const TensorView& spatial_shapes, const TensorView& sampling_locations,
                          const TensorView& attention_weights, const TensorView& grad_output,
                          const DeformAttnGradients& gradients,
                          const DeformAttnOptions& options = {});

struct FusedDeformAttnOptions {
  /// As in DeformAttnOptions.
  std::optional<TensorView> level_start_index{};
  std::optional<std::vector<std::int64_t>> points_per_level{};
  double box_scale = 0.5;
};

/// Bilinear deform_attn, with a layer's softmax and location arithmetic inside. The three inputs
/// after `spatial_shapes` may have any floating dtype, but float64 only beside a float64 value.
///
/// @param reference_points  [B, Q, L or 1, 2], for locations of reference + offset / (W, H); or
///                          [B, Q, L or 1, 4] boxes (x, y, w, h), for (x, y) + offset / the
///                          level's point count * (w, h) * box_scale
/// @param offsets           shaped as deform_attn's locations
/// @param logits            shaped as its weights; the softmax runs over all of a head's points
void fused_deform_attn(const Context& context, const TensorView& value,
                       const TensorView& spatial_shapes, const TensorView& reference_points,
                       const TensorView& offsets, const TensorView& logits,
                       const MutableTensorView& output, const FusedDeformAttnOptions& options = {});

/// The gradients to compute. Each has its input's shape and dtype, and is overwritten.
struct FusedDeformAttnGradients {
  std::optional<MutableTensorView> value{};
  std::optional<MutableTensorView> reference_points{};
  std::optional<MutableTensorView> offsets{};
  std::optional<MutableTensorView> logits{};
};

void fused_deform_attn_backward(const Context& context, const TensorView& value,
                                const TensorView& spatial_shapes,
                                const TensorView& reference_points, const TensorView& offsets,
                                const TensorView& logits, const TensorView& grad_output,
                                const FusedDeformAttnGradients& gradients,
                                const FusedDeformAttnOptions& options = {});

}  // namespace gatherops
#pragma GCC visibility pop
