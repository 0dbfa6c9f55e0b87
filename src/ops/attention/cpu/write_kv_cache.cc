// Writes tokens to a cache: as they are, or scaled and rounded.

#include "simd/dispatch.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "ops/attention/cpu/write_kv_cache.cc"
#include <hwy/foreach_target.h>

#include <algorithm>

#include "core/scratch.h"
#include "ops/attention/written_rows.h"
#include "simd/rows-inl.h"

HWY_BEFORE_NAMESPACE();
namespace gatherops::attend::HWY_NAMESPACE {
namespace {

using namespace simd::HWY_NAMESPACE;  // NOLINT(google-build-using-namespace)

HWY_INLINE float largest_finite(const float* row, Index columns) {
  Floats largest = hn::Zero(kFloats);
  for (Index c = 0; c < columns; c += kLanes) {
    const Floats value = load(row + c, columns - c);
    largest = hn::Max(largest, hn::IfThenElseZero(hn::IsFinite(value), hn::Abs(value)));
  }
  return hn::ReduceMax(kFloats, largest);
}

HWY_NOINLINE void convert_row(const Rows& from, const MutableRows& to, double scale, float* chosen,
                              float* row) {
  widen_rows(from, 1, 0, row, 0);
  if (chosen != nullptr) {
    scale = *chosen = token_scale(largest_finite(row, from.columns),
                                  static_cast<float>(bounds_of(to.dtype).highest));
  }
  const Floats divisor = hn::Set(kFloats, static_cast<float>(scale));
  if (is_quantized(to.dtype)) {
    const Floats lowest = hn::Set(kFloats, static_cast<float>(bounds_of(to.dtype).lowest));
    const Floats highest = hn::Set(kFloats, static_cast<float>(bounds_of(to.dtype).highest));
    const Floats to_lanes = hn::Set(kFloats, 1 / vector_unit(to.dtype));
    for (Index c = 0; c < from.columns; c += kLanes) {
      const Floats value = load(row + c);
      const Floats bounded = hn::Mul(hn::Clamp(hn::Div(value, divisor), lowest, highest), to_lanes);
      store(hn::IfThenElse(hn::IsFinite(value), bounded, hn::NaN(kFloats)), row + c);
    }
  } else {
    for (Index c = 0; c < from.columns; c += kLanes)
      store(hn::Div(load(row + c), divisor), row + c);
  }
  narrow_rows(row, 0, to, 1, 0);
}

void convert_tokens(const Context& context, const CacheWriteProblem& problem,
                    const Config& config) {
  const Index stride =
      round_up(std::max(problem.tokens[0].shape()[2], problem.tokens[1].shape()[2]), kCacheLine);
  const Scratch<float> rows(context, config["threads"] * stride);
  for_each_written_row(
      context, problem, config,
      [&](int worker, const Rows& from, const MutableRows& to, double scale, float* chosen) {
        convert_row(from, to, scale, chosen, &rows[worker * stride]);
      });
}

}  // namespace
}  // namespace gatherops::attend::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace gatherops::attend {

void write_kv_cache_copy(const Context& context, const CacheWriteProblem& problem,
                         const Config& config) {
  for_each_written_row(
      context, problem, config,
      [](int, const Rows&, const MutableRows& to, double, float*) { unsupported(to.dtype); });
}

void write_kv_cache_simd(const Context& context, const CacheWriteProblem& problem,
                         const Config& config) {
  GATHEROPS_DISPATCH(context.cpu_backend, convert_tokens)(context, problem, config);
}

}  // namespace gatherops::attend
#endif
