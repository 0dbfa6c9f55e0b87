#include "frontend/overlap.h"

#include <algorithm>
#include <array>
#include <cstdint>
#include <cstdlib>

#include "core/arithmetic.h"

namespace gatherops {
namespace {

/// Decides whether sum(stride[i] * x[i]) can fall in an interval, for integers 0 <= x[i] <=
/// most[i].
class BoundedSum {
 public:
  /// Adds stride * x for x in [low, high].
  void add(Index stride, Index low, Index high) {
    constant_ += stride * (stride < 0 ? high : low);
    if (stride == 0 || low == high) return;
    const Term term{.stride = std::abs(stride), .most = high - low};
    reach_ += term.stride * term.most;
    auto* const end = terms_.data() + count_;
    auto* const place =
        std::find_if(terms_.data(), end, [&](const Term& t) { return t.stride <= term.stride; });
    if (place != end && place->stride == term.stride) {
      place->most += term.most;
      return;
    }
    std::copy_backward(place, end, end + 1);
    *place = term;
    ++count_;
  }

  bool can_fall_in(Index low, Index high) {
    return search(0, low - constant_, high - constant_, reach_);
  }

 private:
  struct Term {
    Index stride;
    Index most;
  };

  // Largest stride first: in nested layouts that leaves one or two candidates for each term.
  bool search(int first, Index low, Index high, Index reach) {
    if (high < 0 || low > reach || --budget_ < 0) return false;
    if (first == count_) return true;
    const Term term = terms_[first];
    const Index rest = reach - term.stride * term.most;
    const Index last = std::min(high / term.stride, term.most);
    for (Index x = ceil_div(std::max<Index>(low - rest, 0), term.stride); x <= last && budget_ > 0;
         ++x) {
      if (search(first + 1, low - x * term.stride, high - x * term.stride, rest)) return true;
    }
    return false;
  }

  std::array<Term, std::size_t{2} * Dims::kMaxRank> terms_{};
  int count_ = 0;
  Index constant_ = 0;
  Index reach_ = 0;
  int budget_ = 4096;
};

/// How far from its first element, in either direction, a view's bytes can lie.
Index reach_of(const TensorView& view) {
  Index elements = 1;
  for (int axis = 0; axis < view.rank(); ++axis) {
    elements += std::abs(view.strides()[axis] * (view.shape()[axis] - 1));
  }
  return elements * size_of(view.dtype());
}

/// Adds the byte offsets of a view's elements, times `sign`.
void add_offsets(BoundedSum& sum, const TensorView& view, Index sign) {
  for (int axis = 0; axis < view.rank(); ++axis) {
    if (view.shape()[axis] == 1) continue;
    sum.add(sign * view.strides()[axis] * size_of(view.dtype()), 0, view.shape()[axis] - 1);
  }
}

}  // namespace

bool provably_overlaps_itself(const TensorView& view) {
  if (view.empty() || view.strides() == contiguous_strides(view.shape())) return false;
  // Two positions that collide differ first on some axis, and there by at least one.
  for (int first = 0; first < view.rank(); ++first) {
    if (view.shape()[first] == 1) continue;
    BoundedSum distance;
    for (int axis = first; axis < view.rank(); ++axis) {
      const Index most = view.shape()[axis] - 1;
      distance.add(view.strides()[axis], axis == first ? 1 : -most, most);
    }
    if (distance.can_fall_in(0, 0)) return true;
  }
  return false;
}

bool provably_overlap(const TensorView& a, const TensorView& b) {
  if (a.empty() || b.empty()) return false;
  const auto gap = static_cast<Index>(reinterpret_cast<std::uintptr_t>(b.data()) -
                                      reinterpret_cast<std::uintptr_t>(a.data()));
  if (std::abs(gap) >= reach_of(a) + reach_of(b)) return false;  // Spares most calls the search.
  BoundedSum distance;
  add_offsets(distance, a, 1);
  add_offsets(distance, b, -1);
  return distance.can_fall_in(gap - size_of(a.dtype()) + 1, gap + size_of(b.dtype()) - 1);
}

}  // namespace gatherops
