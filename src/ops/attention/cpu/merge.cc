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

constexpr Index kChunk = 256;

void blend(const Rows& a, double weight_a, const Rows& b, double weight_b, const MutableRows& out) {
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

double split_gradient(const Rows& incoming, const std::array<Rows, 2>& outs,
                      const std::array<double, 2>& shares,
                      const std::array<MutableRows, 2>& gradients) {
  std::array<float, kChunk> gradient;
  std::array<std::array<float, kChunk>, 2> parts;
  double dot = 0;
  for (const auto [column, end] : Parts({0, incoming.columns}, kChunk)) {
    const Index count = end - column;
    widen_rows(incoming.column_range(column, count), 1, 0, gradient.data(), 0);
    for (int i = 0; i < 2; ++i)
      widen_rows(outs[i].column_range(column, count), 1, 0, parts[i].data(), 0);
    Floats sum = hn::Zero(kFloats);
    for (Index c = 0; c < count; c += kLanes) {
      const Floats own = load(&gradient[c]);
      sum = hn::MulAdd(own, hn::Sub(load(&parts[0][c]), load(&parts[1][c])), sum);
      for (int i = 0; i < 2; ++i)
        store(hn::Mul(own, hn::Set(kFloats, static_cast<float>(shares[i]))), &parts[i][c]);
    }
    dot += hn::ReduceSum(kFloats, sum);
    for (int i = 0; i < 2; ++i)
      narrow_rows(parts[i].data(), 0, gradients[i].column_range(column, count), 1, 0);
  }
  return dot;
}

}  // namespace
}  // namespace gatherops::attend::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace gatherops::attend {

void merge_simd(const Context& context, const MergeCall& call, const Config& /*config*/) {
  merge_rows(context, call, GATHEROPS_DISPATCH(context.cpu_backend, blend));
}

void merge_backward_simd(const Context& context, const MergeBackwardCall& call,
                         const Config& /*config*/) {
  merge_rows_backward(context, call, GATHEROPS_DISPATCH(context.cpu_backend, split_gradient));
}

}  // namespace gatherops::attend
#endif
