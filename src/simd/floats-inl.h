// Vectors of float, loaded from and stored to float32, float16 or bfloat16 memory.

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

template <class T>
using TagOf = hn::Rebind<T, FloatTag>;

template <class T>
HWY_INLINE Floats widen(hn::Vec<TagOf<T>> narrow) {
  if constexpr (std::is_same_v<T, float>) {
    return narrow;
  } else if constexpr (std::is_same_v<T, hwy::float16_t> && HWY_TARGET == HWY_SSE2) {
    // Without F16C, Highway widens inf and NaN to finite numbers from 65536 up.
    const Floats wide = hn::PromoteTo(kFloats, narrow);
    const auto special = hn::Ge(hn::Abs(wide), hn::Set(kFloats, 65536.0F));
    return hn::Or(wide, hn::IfThenElseZero(special, hn::Inf(kFloats)));
  } else {
    return hn::PromoteTo(kFloats, narrow);
  }
}

/// Rounds to nearest even.
template <class T>
HWY_INLINE hn::Vec<TagOf<T>> narrow(Floats wide) {
  if constexpr (std::is_same_v<T, float>) {
    return wide;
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
      break;
  }
  unsupported(dtype);
}

}  // namespace gatherops::simd::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
