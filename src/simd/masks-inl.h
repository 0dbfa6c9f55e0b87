// Comparisons of vectors, as the bits of a word.

#if defined(GATHEROPS_SIMD_MASKS_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef GATHEROPS_SIMD_MASKS_INL_H
#undef GATHEROPS_SIMD_MASKS_INL_H
#else
#define GATHEROPS_SIMD_MASKS_INL_H
#endif

#include <bit>
#include <cstdint>

#include "simd/dispatch.h"

#include <hwy/highway.h>

#include "core/arithmetic.h"

HWY_BEFORE_NAMESPACE();
namespace gatherops::simd::HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;

constexpr Index kWordBits = 64;

/// For a count from 1 to 64.
HWY_INLINE std::uint64_t lowest_bits(Index count) {
  return ~std::uint64_t{0} >> (kWordBits - count);
}

}  // namespace gatherops::simd::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
