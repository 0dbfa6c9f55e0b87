#pragma once

// Rotated boxes. A box is (x, y, length, width, angle), or (x, y, z, length, width, height, angle),
// about its centre. The angle is in radians, and the length lies along (cos, sin). Each tensor of
// numbers may have any floating dtype, and the geometry is worked out in float64.

#include <cstdint>
#include <optional>

#include "gatherops/context.h"
#include "gatherops/tensor.h"

#pragma GCC visibility push(default)
namespace gatherops::boxes {

/// The area that two boxes share, or for seven columns the volume. It is 0 if a size is zero or
/// negative, and NaN if a number is not finite.
///
/// @param a       [N, 5 or 7]
/// @param b       [M, the same]
/// @param output  [N, M] for every pair, or [N] for row against row; overwritten
void intersection(const Context& context, const TensorView& a, const TensorView& b,
                  const MutableTensorView& output);

/// The same divided by the union, from 0 to 1.
void iou(const Context& context, const TensorView& a, const TensorView& b,
         const MutableTensorView& output);

struct NmsOptions {
  /// [N], int32 or int64. A box suppresses only those with its own label.
  std::optional<TensorView> labels{};
  /// Stops once so many are kept.
  std::optional<std::int64_t> max_boxes{};
};

/// Greedy non-maximum suppression on the ground plane. It drops a box whose IoU with a kept one is
/// above `threshold`, and returns the kept rows as int64, best first. Of equal scores the lower row
/// goes first, and NaN goes before any number.
[[nodiscard]] Tensor nms(const Context& context, const TensorView& boxes, const TensorView& scores,
                         double threshold, const NmsOptions& options = {});

/// Whether each point lies in each box. The top and bottom faces belong to a box. Its sides do not,
/// and `margin` moves them outwards.
///
/// @param boxes   [N, 5 or 7]
/// @param points  [M, 3]; beside five columns z is ignored, and may be left out
/// @param output  [M, N] bool, overwritten
void contains(const Context& context, const TensorView& boxes, const TensorView& points,
              const MutableTensorView& output, double margin = 0);

/// Writes each point's lowest box, or -1, to `output`, which is [M] int64.
void first_containing(const Context& context, const TensorView& boxes, const TensorView& points,
                      const MutableTensorView& output, double margin = 0);

}  // namespace gatherops::boxes
#pragma GCC visibility pop
