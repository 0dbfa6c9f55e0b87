#include "simd/dispatch.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "ops/attention/cpu/merge.cc"
#include <hwy/foreach_target.h>

#include <array>

#include "core/config.h"
#include "ops/attention/merge_rows.h"
#include "simd/rows-inl.h"

HWY_BEFORE_NAMESPACE();
namespace gatherops::attend::HWY_NAMESPACE {
namespace {

using namespace simd::HWY_NAMESPACE;  // NOLINT(google-build-using-namespace)

void blend(const Rows& a, double weight_a, const Rows& b, double weight_b, const MutableRows& out) {
  constexpr Index kChunk = 256;
  std::array<float, kChunk> first;
  std::array<float, kChunk> second;
  for (const auto [column, end] : Parts({0, out.columns}, kChunk)) {
    const Index count = end - column;
    widen_rows(a.column_range(column, count), 1, 0, first.data(), 0);
    widen_rows(b.column_range(column, count), 1, 0, second.data(), 0);
    for (Index c = 0; c < count; c += kLanes) {
      const Floats share = hn::Mul(hn::Set(kFloats, static_cast<float>(weight_a)), load(&first[c]));
      store(hn::MulAdd(hn::Set(kFloats, static_cast<float>(weight_b)), load(&second[c]), share),
            &first[c]);
    }
    narrow_rows(first.data(), 0, out.column_range(column, count), 1, 0);
  }
}

}  // namespace
}  // namespace gatherops::attend::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace gatherops::attend {

void merge_simd(const Context& context, const MergeCall& call, const Config& /*config*/) {
  merge_rows(context, call, GATHEROPS_DISPATCH(context.cpu_backend, blend));
}

}  // namespace gatherops::attend
#endif
