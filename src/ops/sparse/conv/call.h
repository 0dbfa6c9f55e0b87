#pragma once

#include <optional>

#include "ops/sparse/map_data.h"

// Arguments whose shapes are checked, on any device.

namespace gatherops::sparse {

constexpr Index kMaxCudaChannels = Index{1} << 24;

/// targets = bias + the sum over pairs of sources * weight[tap]. The forward pass, and with the
/// pairs reversed and the weight transposed, the gradient of the features. Depthwise kernels take a
/// weight of [*kernel_size, 1, C], and multiply channel by channel.
struct ConvCall {
  Pairs pairs;
  TensorView sources;  ///< [num_sources, depth]
  TensorView weight;   ///< [*kernel_size, depth, columns]
  std::optional<TensorView> bias;
  MutableTensorView targets;             ///< [num_targets, columns]
  std::optional<TensorView> residual{};  ///< Added to the targets, before the ReLU.
  bool relu = false;
};

struct TileCall {
  Pairs pairs;
  Dims kernel_size;
};

struct WeightGradientCall {
  Pairs pairs;  ///< Towards the outputs.
  TensorView features;
  TensorView grad_output;
  MutableTensorView gradient;
};

struct BiasGradientCall {
  TensorView grad_output;
  MutableTensorView gradient;
};

}  // namespace gatherops::sparse
