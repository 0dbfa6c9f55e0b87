#pragma once

// Which calls the tiled kernels take, and in what blocks: plain host code, for the chooser and the
// launches. The blocks' shapes come from counts of bytes and registers, and not from timings.

#include <optional>

#include "core/config.h"
#include "cuda/runtime.h"
#include "ops/sparse/conv/call.h"

namespace gatherops::sparse::tiled {

/// A weight that can be read where it lies. Pitches are in bytes.
struct WeightLayout {
  int tap_pitch;
  int line_pitch;
  bool depth_last;  ///< Whether a tap's matrix lies as [columns, depth], and not the reverse.
};

std::optional<WeightLayout> layout_of(const TensorView& weight);

/// The terms of each sum that conv_tiled takes in one round.
constexpr int kRoundTerms = 64;

/// Of conv_tiled's shared memory: its stages, and then a tile's rows and steps.
Index conv_shared_bytes(Index columns, Index stages, Index taps);

bool supports_conv(const ConvCall& call, const cuda::Capabilities& card);
/// A block's `columns`, and its `stages`.
Config conv_config(const ConvCall& call, const cuda::Capabilities& card);

bool supports_narrow_conv(const ConvCall& call, const cuda::Capabilities& card);
/// The padded `depth` and `columns`, and the `blocks`.
Config narrow_config(const ConvCall& call, const cuda::Capabilities& card);

bool supports_gradient(const WeightGradientCall& call, const cuda::Capabilities& card);
/// A block's `side`, and the `parts` that the taps share.
Config gradient_config(const WeightGradientCall& call, const cuda::Capabilities& card);

}  // namespace gatherops::sparse::tiled
