#pragma once

#include <optional>

#include "cuda/queue.h"
#include "gatherops/rope.h"

namespace gatherops::rotary {

/// Arguments whose shapes are checked. The positions have not been read.
struct Checked {
  Rotation q;
  std::optional<Rotation> k;
  /// With positions, [rows, angles]. Otherwise [q's leading axes, angles].
  TensorView cos;
  TensorView sin;
  std::optional<TensorView> positions;  ///< With the shape of q's leading axes.
  Index pairs;
  RopeOptions options;
};

void cuda_rotate(cuda::Queue& queue, const Checked& checked);
void cuda_table(cuda::Queue& queue, const MutableTensorView& table,
                const RopeTableOptions& options);

}  // namespace gatherops::rotary
