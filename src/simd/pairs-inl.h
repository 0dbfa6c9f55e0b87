// Moves two vectors at once, in the order of lanes that is cheapest for their dtype. For bfloat16
// that is the even elements and then the odd ones, which takes no shuffle. For the others it is the
// order in memory.

#if defined(GATHEROPS_SIMD_PAIRS_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef GATHEROPS_SIMD_PAIRS_INL_H
#undef GATHEROPS_SIMD_PAIRS_INL_H
#else
#define GATHEROPS_SIMD_PAIRS_INL_H
#endif

#include <array>

#include "simd/bfloat16-inl.h"

HWY_BEFORE_NAMESPACE();
namespace gatherops::simd::HWY_NAMESPACE {

using Pair = std::array<Floats, 2>;
constexpr Index kPairLanes = 2 * kLanes;

template <class T>
HWY_INLINE Pair load_pair(const T* from) {
  if constexpr (std::is_same_v<T, hwy::bfloat16_t>) {
    const Floats packed =
        in_register(hn::BitCast(kFloats, hn::LoadU(hn::Repartition<T, FloatTag>(), from)));
    return {first_of_packed(packed), second_of_packed(packed)};
  } else if constexpr (std::is_same_v<T, Float8>) {
    const hn::Repartition<std::int16_t, FloatTag> shorts;
    const auto bytes = hn::LoadU(hn::Rebind<std::int8_t, decltype(shorts)>(),
                                 reinterpret_cast<const std::int8_t*>(from));
    const auto halves = float8_as_float16(hn::PromoteTo(shorts, bytes));
    const TagOf<hwy::float16_t> half;
    return {widen<hwy::float16_t>(hn::LowerHalf(half, halves)),
            widen<hwy::float16_t>(hn::UpperHalf(half, halves))};
  } else {
    return {load(from), load(from + kLanes)};
  }
}

/// Rounds to nearest even. A NaN's lowest 16 bits must be zero, or rounding could carry out of it.
template <class T>
HWY_INLINE void store_pair(const Pair& values, T* to) {
  if constexpr (std::is_same_v<T, hwy::bfloat16_t>) {
    const hn::RebindToUnsigned<FloatTag> words;
    const hn::Repartition<std::uint16_t, FloatTag> halves;
    const auto first = hn::BitCast(words, values[0]);
    const auto second = hn::BitCast(words, values[1]);
    const auto kept =
        hn::OddEven(hn::BitCast(halves, second), hn::BitCast(halves, hn::ShiftRight<16>(first)));
    const auto dropped =
        hn::OddEven(hn::BitCast(halves, hn::ShiftLeft<16>(second)), hn::BitCast(halves, first));
    // The top bit of what is dropped rounds up, but for a tie where what is kept is even.
    const auto up =
        hn::ShiftRight<15>(hn::SaturatedSub(dropped, hn::AndNot(kept, hn::Set(halves, 1))));
    hn::StoreU(hn::Add(kept, up), halves, reinterpret_cast<std::uint16_t*>(to));
  } else {
    store(values[0], to);
    store(values[1], to + kLanes);
  }
}

/// Rearranges a row's whole pairs to match those of `dtype`. What is left over stays as it is.
HWY_INLINE void to_pair_order(DType dtype, float* row, Index columns) {
  if (dtype != DType::kBFloat16) return;
  for (; columns >= kPairLanes; columns -= kPairLanes, row += kPairLanes) {
    Pair pair;
    hn::LoadInterleaved2(kFloats, row, pair[0], pair[1]);
    store_pair(pair, row);
  }
}

HWY_INLINE void from_pair_order(DType dtype, float* row, Index columns) {
  if (dtype != DType::kBFloat16) return;
  for (; columns >= kPairLanes; columns -= kPairLanes, row += kPairLanes) {
    const Pair pair = load_pair(row);
    hn::StoreInterleaved2(pair[0], pair[1], kFloats, row);
  }
}

}  // namespace gatherops::simd::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
