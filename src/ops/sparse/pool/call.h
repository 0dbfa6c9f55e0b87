#pragma once

#include <optional>

#include "ops/sparse/map_data.h"

// Arguments whose shapes are checked, on any device.

namespace gatherops::sparse {

struct PoolCall {
  Pairs pairs;  ///< Towards the outputs.
  bool maximum;
  TensorView features;
  MutableTensorView output;
};

struct PoolGradientCall {
  Pairs forward;
  Pairs backward;
  std::optional<TensorView> max_of;  ///< A max pool's features.
  TensorView grad_output;
  MutableTensorView gradient;
};

}  // namespace gatherops::sparse
