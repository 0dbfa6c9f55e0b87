// Vectors of float, loaded from and stored to memory of 8, 16 or 32 bits.

#if defined(GATHEROPS_SIMD_FLOATS_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef GATHEROPS_SIMD_FLOATS_INL_H
#undef GATHEROPS_SIMD_FLOATS_INL_H
#else
#define GATHEROPS_SIMD_FLOATS_INL_H
#endif

#include <cstdint>
#include <type_traits>

#include "simd/dispatch.h"

#include <hwy/highway.h>

#include "core/arithmetic.h"
#include "core/dtype.h"

HWY_BEFORE_NAMESPACE();
namespace gatherops::simd::HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;

using FloatTag = hn::ScalableTag<float>;
using IntTag = hn::RebindToSigned<FloatTag>;
using Floats = hn::Vec<FloatTag>;
using Ints = hn::Vec<IntTag>;

constexpr FloatTag kFloats;
constexpr IntTag kInts;
constexpr Index kLanes = hn::MaxLanes(kFloats);

/// The bits of a float8_e4m3fn. Its vectors hold 1 / 256 of its values, which is what they are
/// worth as float16: see vector_unit.
using Float8 = std::uint8_t;

template <class T>
using TagOf = hn::Rebind<T, FloatTag>;

/// Moves each lane's 7 bits of magnitude to the top of a float16's, less its highest bit of
/// exponent. That one is set only for NaN, by a carry out of the seven.
template <class Shorts>
HWY_INLINE auto float8_as_float16(Shorts sign_extended) {
  const hn::DFromV<Shorts> shorts;
  const Shorts moved = hn::ShiftLeft<7>(sign_extended);
  const Shorts carried = hn::And(hn::Add(moved, hn::Set(shorts, 0x80)), hn::Set(shorts, 0x4000));
  return hn::BitCast(hn::Rebind<hwy::float16_t, decltype(shorts)>(), hn::Xor(moved, carried));
}

template <class T>
HWY_INLINE Floats widen(hn::Vec<TagOf<T>> narrow) {
  if constexpr (std::is_same_v<T, float>) {
    return narrow;
  } else if constexpr (std::is_same_v<T, std::int8_t>) {
    return hn::ConvertTo(kFloats, hn::PromoteTo(kInts, narrow));
  } else if constexpr (std::is_same_v<T, Float8>) {
    return widen<hwy::float16_t>(float8_as_float16(
        hn::PromoteTo(TagOf<std::int16_t>(), hn::BitCast(TagOf<std::int8_t>(), narrow))));
  } else if constexpr (std::is_same_v<T, hwy::float16_t> && HWY_TARGET == HWY_SSE2) {
    // Without F16C, Highway widens inf and NaN to finite numbers from 65536 up.
    const Floats wide = hn::PromoteTo(kFloats, narrow);
    const auto special = hn::Ge(hn::Abs(wide), hn::Set(kFloats, 65536.0F));
    return hn::Or(wide, hn::IfThenElseZero(special, hn::Inf(kFloats)));
  } else {
    return hn::PromoteTo(kFloats, narrow);
  }
}

HWY_INLINE hn::Vec<TagOf<Float8>> narrow_to_float8(Floats wide) {
  const Floats magnitude = hn::Abs(wide);
  // Adding a power of two 2^20 times as large rounds to three bits of fraction, which end up last.
  const Floats binade = hn::And(hn::Max(magnitude, hn::Set(kFloats, 0x1p-14F)), hn::Inf(kFloats));
  const Floats shifter = hn::Mul(binade, hn::Set(kFloats, 0x1p20F));
  const Ints steps =
      hn::Sub(hn::BitCast(kInts, hn::Add(magnitude, shifter)), hn::BitCast(kInts, shifter));
  const Ints below =
      hn::Sub(hn::ShiftRight<20>(hn::BitCast(kInts, binade)), hn::Set(kInts, (127 - 14) * 8));
  const Ints bits = hn::IfThenElse(hn::RebindMask(kInts, hn::IsNaN(wide)), hn::Set(kInts, 0x7F),
                                   hn::Add(below, steps));
  const Ints sign = hn::And(hn::ShiftRight<24>(hn::BitCast(kInts, wide)), hn::Set(kInts, 0x80));
  return hn::DemoteTo(TagOf<Float8>(), hn::Or(bits, sign));
}

/// Rounds to nearest even. For 8 bits, a value must be within the dtype's bounds or NaN, which int8
/// takes as 0.
template <class T>
HWY_INLINE hn::Vec<TagOf<T>> narrow(Floats wide) {
  if constexpr (std::is_same_v<T, float>) {
    return wide;
  } else if constexpr (std::is_same_v<T, std::int8_t>) {
    return hn::DemoteTo(TagOf<T>(), hn::NearestInt(hn::IfThenZeroElse(hn::IsNaN(wide), wide)));
  } else if constexpr (std::is_same_v<T, Float8>) {
    return narrow_to_float8(wide);
  } else {
    return hn::DemoteTo(TagOf<T>(), wide);
  }
}

template <class T>
HWY_INLINE Floats load(const T* from) {
  return widen<T>(hn::LoadU(TagOf<T>(), from));
}

/// Reads only `count` elements; the other lanes are zero.
template <class T>
HWY_INLINE Floats load(const T* from, Index count) {
  return widen<T>(hn::LoadN(TagOf<T>(), from, count));
}

template <class T>
HWY_INLINE void store(Floats values, T* to) {
  hn::StoreU(narrow<T>(values), TagOf<T>(), to);
}

/// Writes only `count` elements.
template <class T>
HWY_INLINE void store(Floats values, T* to, Index count) {
  hn::StoreN(narrow<T>(values), TagOf<T>(), to, count);
}

/// For a loaded vector with several uses. g++ would load it again for each, and run out of loads.
HWY_INLINE Floats in_register(Floats vector) {
#if HWY_ARCH_X86 && HWY_COMPILER_GCC_ACTUAL
  asm("" : "+v"(vector.raw));
#endif
  return vector;
}

/// Calls `body` with `count`, from 1 to kMost, as a std::integral_constant.
template <int kMost, class Body>
HWY_INLINE void with_constant(Index count, const Body& body) {
  if constexpr (kMost > 1) {
    if (count < kMost) return with_constant<kMost - 1>(count, body);
  }
  body(std::integral_constant<int, kMost>());
}

/// Calls `body(T{})` with the element type of float32, float16 or bfloat16.
template <class Body>
HWY_INLINE void with_element_type(DType dtype, const Body& body) {
  switch (dtype) {
    case DType::kFloat32:
      return body(float{});
    case DType::kFloat16:
      return body(hwy::float16_t{});
    case DType::kBFloat16:
      return body(hwy::bfloat16_t{});
    case DType::kFloat64:
    case DType::kInt32:
    case DType::kInt64:
    case DType::kBool:
    case DType::kFloat8E4M3:
    case DType::kInt8:
      break;
  }
  unsupported(dtype);
}

/// The same for the dtypes of a KV cache, which may also have 8 bits.
template <class Body>
HWY_INLINE void with_cache_type(DType dtype, const Body& body) {
  if (dtype == DType::kFloat8E4M3) return body(Float8{});
  if (dtype == DType::kInt8) return body(std::int8_t{});
  with_element_type(dtype, body);
}

/// A lane, times this, is the element that it was loaded from or will be stored as.
constexpr float vector_unit(DType dtype) { return dtype == DType::kFloat8E4M3 ? 256 : 1; }

}  // namespace gatherops::simd::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
