#pragma once

#include <optional>
#include <vector>

#include "core/arithmetic.h"
#include "gatherops/deform_attn.h"

namespace gatherops::deform {

/// Each CUDA block holds the level table in shared memory, and pixels and points are counted in 32
/// bits.
constexpr Index kMaxCudaLevels = 512;
constexpr Index kMaxCudaCount = Index{1} << 30;

/// Arguments whose shapes are checked, on any device. The level tables have not been read.
struct Call {
  TensorView value;
  TensorView shapes;
  std::optional<TensorView> starts;
  TensorView locations;
  TensorView weights;
  std::vector<Index> point_ends;  ///< For each level, where its points end among the K.
  SamplingMode mode;
  /// [B, Q, L or 1, 2 or 4]. With them, `locations` are offsets and `weights` are logits.
  std::optional<TensorView> references{};
  double box_scale = 0;

  [[nodiscard]] Index points() const { return point_ends.empty() ? 0 : point_ends.back(); }
};

struct ForwardCall : Call {
  MutableTensorView output;  ///< [B, Q, M, D]
};

struct BackwardCall : Call {
  TensorView grad_output;  ///< [B, Q, M, D]
  DeformAttnGradients gradients;
  bool deterministic;
  std::optional<MutableTensorView> grad_references{};
};

}  // namespace gatherops::deform
