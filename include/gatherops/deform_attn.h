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

}  // namespace gatherops
#pragma GCC visibility pop
