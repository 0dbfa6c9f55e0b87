#pragma once

#include <array>
#include <functional>
#include <optional>

#include "core/token_rows.h"
#include "gatherops/sparse.h"
#include "ops/sparse/keys.h"
#include "ops/sparse/map_data.h"

namespace gatherops::sparse {

struct GridAxis {
  double low;
  double high;
  double size;
  Index cells;

  /// The cell of a coordinate, or -1. Computed in `Real`, as other voxelizers do, since many points
  /// of a real scan lie on a boundary.
  template <class Real>
  [[nodiscard]] constexpr Row cell(Real at) const {
    if (!(at >= static_cast<Real>(low) && at < static_cast<Real>(high))) return -1;
    const double steps = (at - static_cast<Real>(low)) / static_cast<Real>(size);
    return steps < static_cast<double>(cells) ? static_cast<Row>(steps) : -1;
  }
};

/// Checked arguments of voxelize, on any device.
struct VoxelCall {
  TensorView points;
  std::array<GridAxis, 3> axes;
  std::optional<Index> max_points;
  Index max_voxels;

  [[nodiscard]] KeyLayout layout() const;
  /// Uninitialised results from `make(dtype, shape)`.
  [[nodiscard]] Voxels new_voxels(Index voxels,
                                  const std::function<Tensor(DType, const Dims&)>& make) const;
};

/// The call as the host reads it.
struct VoxelProblem : VoxelCall {
  explicit VoxelProblem(const VoxelCall& call)
      : VoxelCall(call), count(points.shape()[0]), rows(points) {}

  using Cell = std::array<Row, 3>;
  /// Nothing for a point that is dropped.
  [[nodiscard]] std::optional<Cell> cell_of(Index point) const;
  /// With the features' padding filled in.
  [[nodiscard]] Voxels new_host_voxels(const Context& context, Index voxels) const;

  Index count;
  TensorRows rows;
};

}  // namespace gatherops::sparse
