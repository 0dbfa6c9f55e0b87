#pragma once

// Neighbours and samples of point clouds, which are [N, 3]. All three calls are exact, and a tie
// goes to the lower row. Squared distances are summed from float32 differences, or from float64
// ones for float64 clouds. A point that is not finite is never chosen. A spare slot holds -1.

#include <optional>

#include "gatherops/context.h"
#include "gatherops/tensor.h"

#pragma GCC visibility push(default)
namespace gatherops::points {

/// Divides points and queries into the clouds of a batch. Give both or neither. Each is [B + 1],
/// int32 or int64, and rises from 0 to the number of rows. Rows are numbered through the batch.
struct Batch {
  std::optional<TensorView> point_offsets{};
  std::optional<TensorView> query_offsets{};
};

/// Each query's k nearest points, nearest first.
///
/// @param rows       [M, k] int64, overwritten
/// @param distances  [M, k], squared, and infinite in a spare slot; float32, or float64 for float64
///                   clouds; overwritten
void knn(const Context& context, const TensorView& points, const TensorView& queries,
         const MutableTensorView& rows, const MutableTensorView& distances,
         const Batch& batch = {});

struct Ball {
  double radius = 0;
  double min_radius = 0;
};

/// The k lowest rows with min_radius <= distance < radius, ascending.
///
/// @param rows  [M, k] int64, overwritten
void ball_query(const Context& context, const TensorView& points, const TensorView& queries,
                const Ball& ball, const MutableTensorView& rows, const Batch& batch = {});

/// Starts from each cloud's first row, and then takes the row that is farthest from those taken.
/// No row is taken twice.
///
/// @param rows  [count] int64, or with offsets [B, count]; overwritten
void farthest_points(const Context& context, const TensorView& points,
                     const MutableTensorView& rows,
                     const std::optional<TensorView>& point_offsets = {});

}  // namespace gatherops::points
#pragma GCC visibility pop
