// Arithmetic on bfloat16. A packed float holds the bits of two, the first in its lower half, and
// one instruction adds the products of both to a float32 sum.

#if defined(GATHEROPS_SIMD_BFLOAT16_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef GATHEROPS_SIMD_BFLOAT16_INL_H
#undef GATHEROPS_SIMD_BFLOAT16_INL_H
#else
#define GATHEROPS_SIMD_BFLOAT16_INL_H
#endif

#include <limits>

#include "simd/floats-inl.h"

HWY_BEFORE_NAMESPACE();
namespace gatherops::simd::HWY_NAMESPACE {

HWY_INLINE Floats first_of_packed(Floats packed) {
  return hn::BitCast(kFloats, hn::ShiftLeft<16>(hn::BitCast(kInts, packed)));
}

HWY_INLINE Floats second_of_packed(Floats packed) {
  return hn::And(packed, hn::BitCast(kFloats, hn::Set(kInts, ~0xFFFF)));
}

/// Drops the lower 16 bits of each float.
HWY_INLINE Floats pack(Floats first, Floats second) {
  const hn::RebindToUnsigned<FloatTag> words;
  return hn::Or(hn::BitCast(kFloats, hn::ShiftRight<16>(hn::BitCast(words, first))),
                second_of_packed(second));
}

/// Rounds to nearest, with ties away from zero. A NaN may be lost.
HWY_INLINE Floats round_and_pack(Floats first, Floats second) {
  const auto lifted = [](Floats value) HWY_ATTR {
    const hn::RebindToUnsigned<FloatTag> words;
    return hn::BitCast(kFloats, hn::Add(hn::BitCast(words, value), hn::Set(words, 0x8000)));
  };
  return pack(lifted(first), lifted(second));
}

/// Packs neighbours in a row of floats that bfloat16 holds exactly, and that zeros pad to whole
/// vectors. `to` may be `from`.
HWY_INLINE void pack_row(const float* from, Index columns, float* to) {
  const hn::RebindToUnsigned<FloatTag> words;
  const hn::Half<FloatTag> half;
  for (Index c = 0; c < columns; c += kLanes) {
    const auto bits = hn::ShiftRight<16>(hn::BitCast(words, load(from + c)));
    hn::StoreU(hn::BitCast(half, hn::TruncateTo(TagOf<std::uint16_t>(), bits)), half, to + c / 2);
  }
}

/// Packs rows 2i and 2i + 1 of such a matrix into its row i. An odd last row is packed with zeros.
HWY_INLINE void pack_columns(float* matrix, Index stride, Index rows, Index columns) {
  for (Index row = 0; row < rows; row += 2) {
    const float* const first = matrix + row * stride;
    for (Index c = 0; c < columns; c += kLanes) {
      const Floats second = row + 1 < rows ? load(first + stride + c) : hn::Zero(kFloats);
      store(pack(load(first + c), second), matrix + row / 2 * stride + c);
    }
  }
}

/// Adds the two products of each lane to `sum`. Subnormal factors and sums become zeros. The caller
/// has checked Capabilities::bfloat16. Assembly spares the build two more targets, which would
/// differ in this instruction alone.
HWY_INLINE Floats add_packed_products(Floats a, Floats b, Floats sum) {
#if HWY_TARGET == HWY_AVX3
  asm("vdpbf16ps %2, %1, %0" : "+v"(sum.raw) : "v"(a.raw), "v"(b.raw));
#elif HWY_ARCH_ARM
  asm(".arch_extension bf16\n\tbfdot %0.4s, %1.8h, %2.8h" : "+w"(sum.raw) : "w"(a.raw), "w"(b.raw));
#else
  // A model of vdpbf16ps, so that any x86 processor can test the kernels.
  const auto flushed = [](Floats value) HWY_ATTR {
    const Floats least = hn::Set(kFloats, std::numeric_limits<float>::min());
    return hn::IfThenZeroElse(hn::Lt(hn::Abs(value), least), value);
  };
  sum = flushed(hn::MulAdd(flushed(second_of_packed(a)), flushed(second_of_packed(b)), sum));
  sum = flushed(hn::MulAdd(flushed(first_of_packed(a)), flushed(first_of_packed(b)), sum));
#endif
  return sum;
}

}  // namespace gatherops::simd::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
