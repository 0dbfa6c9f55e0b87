// Moves across lanes: sums of several vectors at once, and transposes.

#if defined(GATHEROPS_SIMD_SHUFFLES_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef GATHEROPS_SIMD_SHUFFLES_INL_H
#undef GATHEROPS_SIMD_SHUFFLES_INL_H
#else
#define GATHEROPS_SIMD_SHUFFLES_INL_H
#endif

#include <array>

#include "simd/floats-inl.h"

HWY_BEFORE_NAMESPACE();
namespace gatherops::simd::HWY_NAMESPACE {

using FourTag = hn::FixedTag<float, 4>;
constexpr FourTag kFour;

template <class Tag>
HWY_INLINE hn::Vec<FourTag> add_blocks(Tag tag, hn::Vec<Tag> vector) {
  if constexpr (hn::MaxLanes(tag) == 4) {
    return vector;
  } else {
    const hn::Half<Tag> half;
    return add_blocks(half, hn::Add(hn::LowerHalf(half, vector), hn::UpperHalf(half, vector)));
  }
}

/// Halves the number of lanes that hold each sum. The even lanes are a's, and the odd ones b's.
HWY_INLINE Floats fold_together(Floats a, Floats b) {
  return hn::Add(hn::InterleaveLower(kFloats, a, b), hn::InterleaveUpper(kFloats, a, b));
}

/// Lane i of the result is the sum of vector i.
HWY_INLINE hn::Vec<FourTag> sum_each(Floats a, Floats b, Floats c, Floats d) {
  return add_blocks(kFloats, fold_together(fold_together(a, c), fold_together(b, d)));
}

/// Transposes a square of kLanes rows. Each round of interleaving rotates the bits of an element's
/// number by one.
HWY_INLINE void transpose_square(const float* from, Index from_stride, float* to, Index to_stride) {
  std::array<Floats, kLanes> rows;
  HWY_UNROLL(16)
  for (Index i = 0; i < kLanes; ++i) rows[i] = load(from + i * from_stride);
  HWY_UNROLL(4)
  for (Index width = 1; width < kLanes; width *= 2) {
    std::array<Floats, kLanes> mixed;
    HWY_UNROLL(8)
    for (Index i = 0; i < kLanes / 2; ++i) {
      mixed[2 * i] = hn::InterleaveWholeLower(kFloats, rows[i], rows[i + kLanes / 2]);
      mixed[2 * i + 1] = hn::InterleaveWholeUpper(kFloats, rows[i], rows[i + kLanes / 2]);
    }
    HWY_UNROLL(16)
    for (Index i = 0; i < kLanes; ++i) rows[i] = mixed[i];
  }
  HWY_UNROLL(16)
  for (Index i = 0; i < kLanes; ++i) store(rows[i], to + i * to_stride);
}

}  // namespace gatherops::simd::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
