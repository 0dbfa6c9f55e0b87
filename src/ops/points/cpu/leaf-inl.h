// A leaf's squared distances from one point, a vector at a time.

#if defined(GATHEROPS_POINTS_LEAF_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef GATHEROPS_POINTS_LEAF_INL_H
#undef GATHEROPS_POINTS_LEAF_INL_H
#else
#define GATHEROPS_POINTS_LEAF_INL_H
#endif

#include "ops/points/cpu/forest.h"
#include "simd/masks-inl.h"

HWY_BEFORE_NAMESPACE();
namespace gatherops::points::HWY_NAMESPACE {

using namespace simd::HWY_NAMESPACE;  // NOLINT(google-build-using-namespace)

template <class Real>
constexpr hn::ScalableTag<Real> kReals{};
template <class Real>
constexpr Index kWidth = hn::MaxLanes(kReals<Real>);

/// Of the points from `i` on, rounded as in squared_distance.
template <class Real>
HWY_INLINE auto distances_at(const Leaf<Real>& leaf, Index i, const Position<Real>& to) {
  const auto square = [i](const Real* axis, Real centre) HWY_ATTR {
    const auto gap = hn::Sub(hn::LoadU(kReals<Real>, axis + i), hn::Set(kReals<Real>, centre));
    return hn::Mul(gap, gap);
  };
  return hn::Add(hn::Add(square(leaf.x, to[0]), square(leaf.y, to[1])), square(leaf.z, to[2]));
}

}  // namespace gatherops::points::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
