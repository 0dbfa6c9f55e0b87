#pragma once

// The checked arguments of the point operators, on any device.

#include <array>
#include <cmath>
#include <optional>

#include "core/arithmetic.h"
#include "core/portable.h"
#include "gatherops/points.h"

namespace gatherops::points {

/// Points or queries. On the CPU, the values of the offsets have been checked too.
struct Clouds {
  TensorView points;
  std::optional<TensorView> offsets;

  [[nodiscard]] Index rows() const { return points.shape()[0]; }
  [[nodiscard]] Index count() const { return offsets ? offsets->shape()[0] - 1 : 1; }

  /// Calls `body(Real{})` with the type that distances are computed in.
  template <class Body>
  void with_real(const Body& body) const {
    points.dtype() == DType::kFloat64 ? body(double{}) : body(float{});
  }
};

/// Either `ball` or `distances` is present.
struct NeighbourCall {
  Clouds points;
  Clouds queries;
  MutableTensorView rows;  ///< Never empty.
  std::optional<Ball> ball;
  std::optional<MutableTensorView> distances;

  [[nodiscard]] Index k() const { return rows.shape()[1]; }
};

struct SampleCall {
  Clouds points;
  MutableTensorView rows;  ///< [B, count]. Never empty.
};

template <class Real>
using Position = std::array<Real, 3>;

template <class Real, class Table>
GATHEROPS_PORTABLE Position<Real> position_at(const Table& table, Index row) {
  return {table.template get<Real>(row, 0), table.template get<Real>(row, 1),
          table.template get<Real>(row, 2)};
}

template <class Real>
GATHEROPS_PORTABLE bool is_finite(const Position<Real>& at) {
  return std::isfinite(at[0]) && std::isfinite(at[1]) && std::isfinite(at[2]);
}

/// nvcc would fuse a plain product into the next sum, and near ties would then fall differently.
template <class Real>
GATHEROPS_PORTABLE Real rounded_square(Real x) {
#ifdef __CUDACC__
  if constexpr (sizeof(Real) == 4) {
    return __fmul_rn(x, x);
  } else {
    return __dmul_rn(x, x);
  }
#else
  return x * x;
#endif
}

/// Every back end rounds in just these steps. Each is monotonic, so the distance to a bounding box
/// bounds that to any point inside it, with no slack.
template <class Real>
GATHEROPS_PORTABLE Real squared_length(Real x, Real y, Real z) {
  return (rounded_square(x) + rounded_square(y)) + rounded_square(z);
}

template <class Real>
GATHEROPS_PORTABLE Real squared_distance(const Position<Real>& a, const Position<Real>& b) {
  return squared_length(a[0] - b[0], a[1] - b[1], a[2] - b[2]);
}

/// A ball's radii, squared.
template <class Real>
struct Shell {
  constexpr explicit Shell(const Ball& ball)
      : inner(static_cast<Real>(ball.min_radius) * static_cast<Real>(ball.min_radius)),
        outer(static_cast<Real>(ball.radius) * static_cast<Real>(ball.radius)) {}

  [[nodiscard]] constexpr bool holds(Real squared) const {
    return squared >= inner && squared < outer;
  }

  Real inner;
  Real outer;
};

}  // namespace gatherops::points
