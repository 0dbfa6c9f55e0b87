#include "simd/dispatch.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "ops/boxes/cpu/envelopes.cc"
#include <hwy/foreach_target.h>

#include "ops/boxes/cpu/envelopes.h"
#include "simd/floats-inl.h"
#include "simd/masks-inl.h"

HWY_BEFORE_NAMESPACE();
namespace gatherops::boxes::HWY_NAMESPACE {
namespace {

using namespace simd::HWY_NAMESPACE;  // NOLINT(google-build-using-namespace)

Index scan(const float* numbers, Index stride, Range range, const Envelope& other,
           Envelopes::Hits& hits) {
  const Floats low_x = hn::Set(kFloats, other.low_x);
  const Floats low_y = hn::Set(kFloats, other.low_y);
  const Floats high_x = hn::Set(kFloats, other.high_x);
  const Floats high_y = hn::Set(kFloats, other.high_y);
  Index count = 0;
  for (const Range word : Parts(range, kWordBits)) {
    std::uint64_t bits = 0;
    for (Index i = 0; i < word.size(); i += kLanes) {
      const float* const at = numbers + word.begin + i;
      const auto in_x = hn::And(hn::Le(load(at), high_x), hn::Ge(load(at + 2 * stride), low_x));
      const auto in_y =
          hn::And(hn::Le(load(at + stride), high_y), hn::Ge(load(at + 3 * stride), low_y));
      bits |= hn::BitsFromMask(kFloats, hn::And(in_x, in_y)) << i;
    }
    for (bits &= lowest_bits(word.size()); bits != 0; bits &= bits - 1) {
      hits[count++] = static_cast<Row>(word.begin + std::countr_zero(bits));
    }
  }
  return count;
}

}  // namespace
}  // namespace gatherops::boxes::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace gatherops::boxes {

// A scan reads whole vectors, and ignores the lanes past its range.
Envelopes::Envelopes(const Context& context, Index capacity)
    : stride_(round_up(capacity, 16) + 16),
      numbers_(context, 4 * stride_, 0),
      scan_(GATHEROPS_DISPATCH(context.cpu_backend, scan)) {}

}  // namespace gatherops::boxes
#endif
