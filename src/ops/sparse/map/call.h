#pragma once

#include <array>
#include <functional>
#include <numeric>
#include <span>

#include "core/arithmetic.h"
#include "core/new_tensor.h"
#include "core/text.h"
#include "gatherops/context.h"
#include "gatherops/error.h"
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
  /// If not, the two sizes only limit the magnitudes of given coordinates.
  bool bounded = true;

  [[nodiscard]] constexpr Index lowest(Index size) const { return bounded ? 0 : 1 - size; }
  [[nodiscard]] constexpr bool holds(Extent extent, Index size) const {
    return extent.low >= lowest(size) && extent.high < size;
  }

  [[nodiscard]] constexpr Index reach() const { return (kernel - 1) * dilation; }
  [[nodiscard]] constexpr Index origin(Index coarse) const { return coarse * stride - padding; }

  /// Whether an output stands at a fine coordinate. A coarse site stands at its window's origin.
  [[nodiscard]] constexpr bool has_output_at(Index fine, bool transposed) const {
    const Index spacing = transposed ? 1 : stride;
    const Index at = transposed ? fine : fine + padding;
    const Index remainder = (spacing & (spacing - 1)) == 0 ? at & (spacing - 1) : at % spacing;
    // Without a branch, as the answer is a coin toss.
    const Index outside = bounded ? at | ((out_size - 1) * spacing - at) : 0;
    return (static_cast<int>(outside >= 0) & static_cast<int>(remainder == 0)) != 0;
  }

  /// The fine coordinates of every window that holds one of `inputs`.
  [[nodiscard]] constexpr Extent fine_extent(Extent inputs, bool submanifold,
                                             bool transposed) const {
    if (transposed) return {origin(inputs.low), origin(inputs.high) + reach()};
    const Index margin = submanifold ? padding : reach();
    return {inputs.low - margin, inputs.high + margin};
  }

  /// The fine coordinates that a tap leads to from either of two sides. Any extent may be empty.
  [[nodiscard]] constexpr Extent joint_extent(Extent fine, Extent coarse, Extent offsets) const {
    if (!coarse.empty()) fine.include({origin(coarse.low), origin(coarse.high)});
    if (fine.empty()) return {0, 0};
    const Index margin = offsets.empty() ? reach() : std::max(-offsets.low, offsets.high);
    return {fine.low - margin, fine.high + margin};
  }
};

// With these, no sum or product of a window's numbers overflows.
constexpr Index kMaxSetting = Index{1} << 29;
constexpr Index kMaxSize = Index{1} << 60;

/// Of a contiguous matrix.
inline Index coordinate_at(const Tensor& coords, Index row, int column) {
  const Index at = row * coords.shape()[1] + column;
  return coords.dtype() == DType::kInt32 ? data_of<const std::int32_t>(coords)[at]
                                         : data_of<const Index>(coords)[at];
}

/// The arguments of kernel_map, with its coordinates checked.
struct MapProblem {
  Tensor coords;  ///< A contiguous copy, all inside the grid.
  int columns;    ///< The batch, then the spatial axes.
  std::array<Axis, kMaxColumns> axes;
  Dims kernel_size;
  bool submanifold;
  bool transposed;
  bool keep_repeats;
  /// For fine coordinates. It covers every window that holds an input.
  KeyLayout layout{};

  [[nodiscard]] Index rows() const { return coords.shape()[0]; }

  /// The most pairs that one input can have: a stride lets through only some of an axis's taps.
  [[nodiscard]] Index most_pairs_each() const {
    Index most = 1;
    for (const Axis& axis : std::span(axes).first(columns)) {
      most *= ceil_div(axis.kernel,
                       transposed ? 1 : axis.stride / std::gcd(axis.stride, axis.dilation));
    }
    return most;
  }

  [[nodiscard]] Tensor new_coords(const Context& context, Index count) const {
    return new_tensor(context, coords.dtype(), {count, columns});
  }
};

/// A map whose coordinates have not been read. Its kernel copies them to `problem.coords`, and
/// passes their box to `check_box`, which throws if it is unusable. If it is only too large for a
/// key, the kernel's result is not used.
struct MapCall {
  const MapProblem& problem;
  TensorView coords;
  std::function<void(const Box&)> check_box;
  bool is_sorted = false;  ///< As `map_of_sorted_sites` promises.
};

/// kernel_map, for coordinates that are a map's outputs: distinct, ascending and inside the grid.
/// On a GPU a submanifold map then need not wait. Its lists have room for every row and tap, and a
/// broken promise raises the alarm.
KernelMap map_of_sorted_sites(const Context& context, const TensorView& coords,
                              const Dims& spatial_shape, const KernelMapOptions& options);

/// A map onto given outputs.
struct OntoProblem : MapProblem {
  Tensor out_coords;                ///< A contiguous copy, or `coords` itself.
  std::optional<Tensor> offsets{};  ///< Likewise a copy.

  [[nodiscard]] bool is_onto_itself() const {
    return out_coords.data() == coords.data() && out_coords.shape() == coords.shape();
  }
};

/// Of the inputs, the outputs and the offsets, whose first column is their first spatial axis.
using OntoBoxes = std::array<Box, 3>;

/// As MapCall. `given` holds what the problem's three tensors are to be copies of.
struct OntoCall {
  const OntoProblem& problem;
  std::array<std::optional<TensorView>, 3> given;
  std::function<void(const OntoBoxes&)> check_boxes;
};

constexpr KeyLayout joint_layout(const std::array<Axis, kMaxColumns>& axes, int columns,
                                 bool transposed, const OntoBoxes& boxes) {
  Box box;
  for (int column = 0; column < columns; ++column) {
    box[column] = axes[column].joint_extent(boxes[transposed ? 1 : 0][column],
                                            boxes[transposed ? 0 : 1][column],
                                            column > 0 ? boxes[2][column - 1] : Extent{});
  }
  return KeyLayout({box.data(), static_cast<std::size_t>(columns)});
}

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
  std::optional<Tensor>
      out_coords{};  ///< Unless given, sorted, so that each output's position is its row.
  std::optional<Tensor> out_order{};
};

inline void check_output_count(Index count) {
  if (count <= kMaxRows) return;
  throw Error(Error::Kind::kValue,
              concat("kernel_map: the map must have fewer than 2^31 outputs, got ", count));
}

/// Its kernels return nothing if an entry is out of range.
struct FromPairsCall {
  std::array<TensorView, 3> lists;  ///< The input rows, output rows and taps.
  PairOptions options;
};

}  // namespace gatherops::sparse
