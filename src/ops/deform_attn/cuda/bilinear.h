#pragma once

// The backward kernels subtract a cell's corners before they take dot products with the incoming
// gradient. Otherwise an offset that all pixels share would swamp the slopes. They start
// from the corner that is nearest to the point, which keeps the value as accurate as a weighted
// sum.

#include <array>

#include "cuda/numbers.h"

namespace gatherops::deform {

/// A point's place along an axis of its cell, from the nearer side.
template <class Real>
struct FromNearest {
  GATHEROPS_DEVICE explicit FromNearest(Real towards)
      : is_flipped(towards > Real{0.5}), distance(is_flipped ? 1 - towards : towards) {}

  /// The cell's side, 0 or 1, that is the nearer (0) or the farther (1).
  [[nodiscard]] GATHEROPS_DEVICE int side(int order) const {
    return is_flipped ? 1 - order : order;
  }
  [[nodiscard]] GATHEROPS_DEVICE Real unflipped(Real slope) const {
    return is_flipped ? -slope : slope;
  }

  bool is_flipped;
  Real distance;
};

/// The bilinear surface through four corners in row-major order is c0 + c1 x + c2 y + c3 x y.
template <class Real>
GATHEROPS_DEVICE std::array<Real, 4> bilinear_coefficients(Real upper_left, Real upper_right,
                                                           Real lower_left, Real lower_right) {
  const Real across = upper_right - upper_left;
  return {upper_left, across, lower_left - upper_left, (lower_right - lower_left) - across};
}

/// Adds the dot products of `incoming` with each of the corners' coefficients.
template <class T>
GATHEROPS_DEVICE void add_coefficient_dots(const std::array<cuda::Words, 4>& corners,
                                           const cuda::Values<T>& incoming,
                                           std::array<cuda::Sum<T>, 4>& dots) {
  const std::array values{cuda::unpack<T>(corners[0]), cuda::unpack<T>(corners[1]),
                          cuda::unpack<T>(corners[2]), cuda::unpack<T>(corners[3])};
  GATHEROPS_UNROLL
  for (int e = 0; e < cuda::kPack<T>; ++e) {
    const auto terms =
        bilinear_coefficients(values[0][e], values[1][e], values[2][e], values[3][e]);
    GATHEROPS_UNROLL
    for (int i = 0; i < 4; ++i) dots[i] += incoming[e] * terms[i];
  }
}

template <class Real>
struct Surface {
  Real value;
  Real x_slope;
  Real y_slope;
};

template <class Real>
GATHEROPS_DEVICE Surface<Real> surface_at(const std::array<Real, 4>& c, FromNearest<Real> x,
                                          FromNearest<Real> y) {
  const Real y_slope = c[2] + x.distance * c[3];
  return {c[0] + x.distance * c[1] + y.distance * y_slope, x.unflipped(c[1] + y.distance * c[3]),
          y.unflipped(y_slope)};
}

}  // namespace gatherops::deform
