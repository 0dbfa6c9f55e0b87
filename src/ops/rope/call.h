#pragma once

#include <optional>

#include "core/arithmetic.h"
#include "gatherops/rope.h"

namespace gatherops::rotary {

/// Arguments whose shapes are checked, on any device. The positions have not been read.
struct Call {
  Rotation q;
  std::optional<Rotation> k;
  /// With positions, [rows, angles]. Otherwise [q's leading axes, angles].
  TensorView cos;
  TensorView sin;
  std::optional<TensorView> positions;  ///< With the shape of q's leading axes.
  Index pairs;
  RopeOptions options;
};

struct TableCall {
  MutableTensorView table;
  RopeTableOptions options;
};

}  // namespace gatherops::rotary
