// Small enough for one file: the checks, the weights in double, and a vector or scalar weighted
// sum.

#include "simd/dispatch.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "ops/attention/merge_attention.cc"
#include <hwy/foreach_target.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <limits>

#include "core/element.h"
#include "core/parallel.h"
#include "core/token_rows.h"
#include "frontend/checker.h"
#include "gatherops/attention.h"
#include "ops/attention/call.h"
#include "simd/rows-inl.h"

HWY_BEFORE_NAMESPACE();
namespace gatherops::attend::HWY_NAMESPACE {
namespace {

using namespace simd::HWY_NAMESPACE;  // NOLINT(google-build-using-namespace)

void blend(const Rows& a, double weight_a, const Rows& b, double weight_b, const MutableRows& out) {
  constexpr Index kChunk = 256;
  std::array<float, kChunk> first;
  std::array<float, kChunk> second;
  for (Index column = 0; column < out.columns; column += kChunk) {
    const Index count = std::min(kChunk, out.columns - column);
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
namespace gatherops {
namespace attend {
namespace {

constexpr double kNoKeys = -std::numeric_limits<double>::infinity();

void reference_blend(const Rows& a, double weight_a, const Rows& b, double weight_b,
                     const MutableRows& out) {
  for (Index c = 0; c < out.columns; ++c)
    set(out, 0, c, weight_a * get(a, 0, c) + weight_b * get(b, 0, c));
}

auto* choose_blend(CpuBackend backend, DType dtype) {
  const bool scalar = backend == CpuBackend::kReference || dtype == DType::kFloat64;
  return scalar ? reference_blend : GATHEROPS_DISPATCH(backend, blend);
}

}  // namespace
}  // namespace attend

void merge_attention(const Context& context, const TensorView& out_a, const TensorView& lse_a,
                     const TensorView& out_b, const TensorView& lse_b, const MutableTensorView& out,
                     const MutableTensorView& lse) {
  Checker check("merge_attention");
  const TensorView merged = out;
  const TensorView merged_lse = lse;
  const std::array<Argument, 3> outs{{{"out_a", out_a}, {"out_b", out_b}, {"out", merged}}};
  const std::array<Argument, 3> lses{{{"lse_a", lse_a}, {"lse_b", lse_b}, {"lse", merged_lse}}};
  for (const Argument& input : {outs[0], lses[0], outs[1], lses[1]}) check.input(input);
  for (const Argument& output : {outs[2], lses[2]}) check.output(output);
  check.floating(outs[0]);
  if (out_a.rank() == 0) check.fail("out_a must have shape [..., Dv], got []");
  for (int i = 0; i < 3; ++i) {
    check.like(outs[i], outs[0], out_a.shape(), "[..., Dv]");
    check.dtype(lses[i], sum_dtype(out_a.dtype()));
    check.shape(lses[i], without_last(out_a.shape()), "out_a's, less the last axis,");
  }
  const CpuBackend backend = check.cpu_backend(context);

  if (lse.empty()) return;
  if (check.on_gpu()) {
    cuda::Queue queue(context, check.device());
    return attend::cuda_merge(queue, {{out_a, out_b, merged}, {lse_a, lse_b, merged_lse}});
  }

  auto* const blend = attend::choose_blend(backend, out.dtype());
  const TokenRows a(out_a, 0);
  const TokenRows b(out_b, 0);
  const MutableTokenRows to(out, 0);
  const auto merge_row = [&](Index row) {
    const double log_a = attend::lse_of_part(load_element(lse.dtype(), element_at(lse_a, row)));
    const double log_b = attend::lse_of_part(load_element(lse.dtype(), element_at(lse_b, row)));
    double merged_lse_value = log_a == attend::kNoKeys ? log_b : log_a;
    if (merged_lse_value == attend::kNoKeys) {
      for (Index c = 0; c < to.columns(); ++c) set(to.token(row), 0, c, 0);
    } else if (log_a == attend::kNoKeys || log_b == attend::kNoKeys) {
      copy_columns((log_b == attend::kNoKeys ? a : b).token(row), to.token(row), 0,
                   {.begin = 0, .end = to.columns()});
    } else {
      const double lse_max = std::max(log_a, log_b);
      const double share_a = std::exp(log_a - lse_max);
      const double share_b = std::exp(log_b - lse_max);
      const double sum = share_a + share_b;
      blend(a.token(row), share_a / sum, b.token(row), share_b / sum, to.token(row));
      merged_lse_value = lse_max + std::log(sum);
    }
    store_element(lse.dtype(), element_at(lse, row), merged_lse_value);
  };

  constexpr Index kRowsPerTask = 64;
  const int threads =
      useful_threads(context, 2.0 * static_cast<double>(element_count(out.shape())));
  parallel_ranges(context, threads, element_count(lse.shape()), task_size(kRowsPerTask),
                  [&](int /*worker*/, Range rows) {
                    for (Index row = rows.begin; row < rows.end; ++row) merge_row(row);
                  });
}

}  // namespace gatherops
#endif
