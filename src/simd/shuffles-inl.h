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

/// Block b of the result is the four floats at `row(first + 4 * b)`.
template <class Tag, class Row>
HWY_INLINE hn::Vec<Tag> load_blocks(Tag tag, const Row& row, Index first) {
  if constexpr (hn::MaxLanes(tag) == 4) {
    return hn::LoadU(tag, row(first));
  } else {
    const hn::Half<Tag> half;
    return hn::Combine(tag, load_blocks(half, row, first + hn::MaxLanes(half)),
                       load_blocks(half, row, first));
  }
}

/// The four columns that start at `row(i)`, for kLanes rows. Loads cross the blocks of a vector, so
/// that no shuffle has to.
template <class Row>
HWY_INLINE std::array<Floats, 4> load_columns(const Row& row) {
  std::array<Floats, 4> rows;
  HWY_UNROLL(4)
  for (Index i = 0; i < 4; ++i) rows[i] = load_blocks(kFloats, row, i);
  HWY_UNROLL(2)
  for (int round = 0; round < 2; ++round) {
    rows = {hn::InterleaveLower(kFloats, rows[0], rows[2]),
            hn::InterleaveUpper(kFloats, rows[0], rows[2]),
            hn::InterleaveLower(kFloats, rows[1], rows[3]),
            hn::InterleaveUpper(kFloats, rows[1], rows[3])};
  }
  return rows;
}

/// Transposes a square of kLanes rows, to a place of its own.
HWY_INLINE void transpose_square(const float* from, Index from_stride, float* to, Index to_stride) {
  HWY_UNROLL(4)
  for (Index first = 0; first < kLanes; first += 4) {
    const auto columns = load_columns([&](Index row) { return from + row * from_stride + first; });
    HWY_UNROLL(4)
    for (Index i = 0; i < 4; ++i) store(columns[i], to + (first + i) * to_stride);
  }
}

}  // namespace gatherops::simd::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
