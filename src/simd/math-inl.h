// Functions for softmax. Unlike Highway's, they pass NaN on.

#if defined(GATHEROPS_SIMD_MATH_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef GATHEROPS_SIMD_MATH_INL_H
#undef GATHEROPS_SIMD_MATH_INL_H
#else
#define GATHEROPS_SIMD_MATH_INL_H
#endif

#include <numbers>

#include "simd/floats-inl.h"

#include <hwy/contrib/math/math-inl.h>

HWY_BEFORE_NAMESPACE();
namespace gatherops::simd::HWY_NAMESPACE {

/// e^x for x <= 0, in half the instructions of a general exp. Exactly 1 at 0, and exactly 0 below
/// -80, so that no product with it is slowed by subnormals.
HWY_INLINE Floats exp_of_nonpositive(Floats x) {
  // Adding this leaves the nearest integer, biased as a float's exponent, in the low bits.
  const Floats magic = hn::Set(kFloats, 0x1.8p23F + 127);
  const Floats log2e = hn::Set(kFloats, std::numbers::log2e_v<float>);
  const Floats shifted = hn::MulAdd(x, log2e, magic);
  const Floats fraction = hn::MulSub(x, log2e, hn::Sub(shifted, magic));
  // A least-squares fit of 2^fraction on [-1/2, 1/2], good to one ulp.
  Floats power = hn::Set(kFloats, 0.000153707049F);
  HWY_UNROLL(6)
  for (const float coefficient : {0.00133998482F, 0.00961837359F, 0.0555032901F, 0.240226477F,
                                  std::numbers::ln2_v<float>, 1.0F}) {
    power = hn::MulAdd(power, fraction, hn::Set(kFloats, coefficient));
  }
  const Floats whole = hn::BitCast(kFloats, hn::ShiftLeft<23>(hn::BitCast(kInts, shifted)));
  return hn::IfThenZeroElse(hn::Lt(x, hn::Set(kFloats, -80.0F)), hn::Mul(power, whole));
}

HWY_INLINE Floats tanh(Floats x) {
  // From 10 on, tanh rounds to 1.
  const Floats bounded = hn::Clamp(x, hn::Set(kFloats, -10.0F), hn::Set(kFloats, 10.0F));
  return hn::IfThenElse(hn::IsNaN(x), x, hn::Tanh(kFloats, bounded));
}

}  // namespace gatherops::simd::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
