#pragma once

// A k-d tree for each cloud, with a tight bounding box at each node.

#include <bit>
#include <limits>
#include <type_traits>

#include "core/scratch.h"
#include "ops/points/problem.h"

namespace gatherops::points {

template <class Real>
constexpr Real kInfinite = std::numeric_limits<Real>::infinity();

/// An integer that fits a Real's lane, so that a row can travel beside its coordinates.
template <class Real>
using LaneRow = std::conditional_t<sizeof(Real) == 4, std::int32_t, std::int64_t>;

template <class Real>
struct BoundingBox {
  Position<Real> low;
  Position<Real> high;

  static BoundingBox empty() {
    constexpr Real kAll = kInfinite<Real>;
    return {{kAll, kAll, kAll}, {-kAll, -kAll, -kAll}};
  }

  /// NaN changes nothing.
  void include(const Position<Real>& lowest, const Position<Real>& highest) {
    for (int axis = 0; axis < 3; ++axis) {
      low[axis] = std::min(low[axis], lowest[axis]);
      high[axis] = std::max(high[axis], highest[axis]);
    }
  }

  /// The least and the greatest squared distance to a point inside.
  [[nodiscard]] Real nearest(const Position<Real>& to) const {
    const auto gap = [&](int axis) {
      return std::max(std::min(to[axis], high[axis]), low[axis]) - to[axis];
    };
    return squared_length(gap(0), gap(1), gap(2));
  }
  [[nodiscard]] Real farthest(const Position<Real>& to) const {
    const auto gap = [&](int axis) {
      return std::max(high[axis] - to[axis], to[axis] - low[axis]);
    };
    return squared_length(gap(0), gap(1), gap(2));
  }
};

template <class Real>
struct Node {
  BoundingBox<Real> box;
  Row lowest_row;  ///< kMaxRows if it is empty.
  Row begin;       ///< Its points' first position.
  Row count;
  Row buffer;      ///< Which of the two holds its points.
  Index children;  ///< The first of two neighbouring nodes, or 0 for a leaf.
};

/// A leaf's points, as four arrays. Whole vectors may be read from each. A point that is not finite
/// is left out, or is all NaN.
template <class Real>
struct Leaf {
  const Real* x;
  const Real* y;
  const Real* z;
  const Real* rows;

  [[nodiscard]] Row row(Index i) const {
    return static_cast<Row>(std::bit_cast<LaneRow<Real>>(rows[i]));
  }
};

/// The most points that a leaf may hold.
struct LeafSizes {
  Index below_a_root;
  Index as_a_root = below_a_root;
};

template <class Real>
class Forest {
 public:
  /// The most lanes that a vector has.
  static constexpr Index kPadding = 16;

  /// Node `i` is the root of cloud `i`. A cloud that fits a leaf as a root keeps its row order.
  Forest(const Context& context, const HostClouds& clouds, LeafSizes leaf_sizes);

  [[nodiscard]] Index size() const { return size_; }
  const Node<Real>& operator[](Index node) const { return nodes_[node]; }

  [[nodiscard]] Leaf<Real> leaf(const Node<Real>& node) const {
    const Real* const x = numbers_at(node.buffer, node.begin);
    const Index count = node.count;
    return {x, x + count, x + 2 * count, x + 3 * count};
  }

 private:
  class Builder;

  [[nodiscard]] Real* numbers_at(Index buffer, Index position) const {
    return &numbers_[4 * (buffer * rows_ + position)];
  }

  Index rows_;
  Index size_ = 0;
  Scratch<Real> numbers_;
  Scratch<Node<Real>> nodes_;
};

extern template class Forest<float>;
extern template class Forest<double>;

}  // namespace gatherops::points
