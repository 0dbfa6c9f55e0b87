#pragma once

#include <array>

#include "core/arithmetic.h"
#include "core/new_tensor.h"
#include "gatherops/context.h"
#include "ops/sparse/keys.h"
#include "ops/sparse/map_data.h"

namespace gatherops::sparse {

/// The window along one column of the coordinates. Tap t joins the coarse coordinate c to the fine
/// one c * stride - padding + t * dilation. Inputs are fine and outputs coarse, unless transposed.
struct Axis {
  Index in_size;
  Index out_size;
  Index kernel = 1;
  Index stride = 1;
  Index padding = 0;
  Index dilation = 1;

  [[nodiscard]] constexpr Index reach() const { return (kernel - 1) * dilation; }
  [[nodiscard]] constexpr Index origin(Index coarse) const { return coarse * stride - padding; }

  /// The fine coordinates of every window that holds one of `inputs`.
  [[nodiscard]] constexpr Extent fine_extent(Extent inputs, bool submanifold,
                                             bool transposed) const {
    if (transposed) return {origin(inputs.low), origin(inputs.high) + reach()};
    const Index margin = submanifold ? padding : reach();
    return {inputs.low - margin, inputs.high + margin};
  }
};

/// Checked arguments of kernel_map.
struct MapProblem {
  Tensor coords;  ///< A contiguous copy, all inside the grid.
  int columns;    ///< The batch, then the spatial axes.
  std::array<Axis, kMaxColumns> axes;
  Dims kernel_size;
  bool submanifold;
  bool transposed;
  /// For fine coordinates. It covers every window that holds an input.
  KeyLayout layout{};

  [[nodiscard]] Index rows() const { return coords.shape()[0]; }

  [[nodiscard]] Index coord(Index row, int column) const {
    const Index at = row * columns + column;
    return coords.dtype() == DType::kInt32 ? static_cast<const std::int32_t*>(coords.data())[at]
                                           : static_cast<const Index*>(coords.data())[at];
  }

  [[nodiscard]] Tensor new_coords(const Context& context, Index count) const {
    return new_tensor(context, coords.dtype(), {count, columns});
  }
};

inline void store_coordinate(const Tensor& coords, Index at, Index value) {
  if (coords.dtype() == DType::kInt32) {
    data_of<std::int32_t>(coords)[at] = static_cast<std::int32_t>(value);
  } else {
    data_of<Index>(coords)[at] = value;
  }
}

/// What a back end adds to a MapProblem to make a map. A submanifold map has no output tensors.
struct FoundPairs {
  Tensor tap_starts;
  Tensor in_order;
  Tensor in_positions;
  Tensor out_positions;
  std::optional<Tensor> out_coords;  ///< Sorted, so that each output's position is its row.
};

/// Throws if there are more outputs than a map can number.
void check_output_count(Index count);

FoundPairs reference_map(const Context& context, const MapProblem& problem);
FoundPairs cpu_map(const Context& context, const MapProblem& problem);

}  // namespace gatherops::sparse
