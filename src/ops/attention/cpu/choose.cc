#include "ops/attention/cpu/choose.h"

#include <algorithm>

#include "core/parallel.h"
#include "core/views.h"
#include "ops/attention/cpu/backward_plan.h"
#include "ops/attention/cpu/plan.h"

namespace gatherops::attend {
namespace {

using simd::Capabilities;
using simd::is_vector_dtype;

bool supports_prefill(const Problem& problem, const Capabilities& /*cpu*/) {
  const auto [q, cache, output] = problem.dtypes();
  return is_vector_dtype(q) && simd::is_vector_cache_dtype(cache) && is_vector_dtype(output) &&
         problem.channels > 0 && problem.value_channels > 0;
}

bool has_sequence_of(const Problem& problem, Range rows) {
  return std::ranges::any_of(problem.sequences, [&](const Sequence& sequence) {
    const Index count = sequence.queries * problem.group();
    return count >= rows.begin && count < rows.end;
  });
}

bool has_short_sequence(const Problem& problem) {
  return has_sequence_of(problem, {.begin = 1, .end = kMostDecodeRows + 1});
}

bool has_long_sequence(const Problem& problem) {
  return has_sequence_of(problem, {.begin = kMostDecodeRows + 1, .end = kFar});
}

bool supports_decode(const Problem& problem, const Capabilities& cpu) {
  return supports_prefill(problem, cpu) && !problem.dropout.active() && !has_long_sequence(problem);
}

/// Each sequence takes the kernel that it would alone, so its bits do not depend on the batch.
bool supports_mixed(const Problem& problem, const Capabilities& cpu) {
  return supports_prefill(problem, cpu) && !problem.dropout.active() &&
         has_short_sequence(problem) && has_long_sequence(problem);
}

/// bfloat16 holds every 8-bit value. Short sequences still take the decode loops.
bool supports_bf16(const Problem& problem, const Capabilities& cpu) {
  const DType cache = problem.k.dtype();
  return supports_prefill(problem, cpu) && problem.q.dtype() == DType::kBFloat16 &&
         (cache == DType::kBFloat16 || is_quantized(cache)) &&
         (problem.dropout.active() || has_long_sequence(problem));
}

bool supports_bf16_fast(const Problem& problem, const Capabilities& cpu) {
  return problem.precision == Precision::kFast && !problem.dropout.active() &&
         !problem.v_scale.per_token && supports_bf16(problem, cpu);
}

Config attention_config(const Problem& problem, const Capabilities& cpu) {
  return {{"threads", useful_threads(cpu.threads, total_cost(problem))}};
}

bool supports_strips(const BackwardProblem& problem, const Capabilities& cpu) {
  return supports_prefill(problem, cpu) && problem.heads > 0;
}

bool supports_bf16_strips(const BackwardProblem& problem, const Capabilities& cpu) {
  return supports_strips(problem, cpu) && problem.q.dtype() == DType::kBFloat16 &&
         problem.grad_output.dtype() == DType::kBFloat16;
}

Config strips_config(const BackwardProblem& problem, const Capabilities& cpu) {
  return {{"threads", useful_threads(cpu.threads, 2.5 * total_cost(problem))},
          {"strip_rows", strip_rows(problem)}};
}

template <class Merge>
bool supports_merge(const Merge& call, const Capabilities& /*cpu*/) {
  return is_vector_dtype(call.outs[0].dtype());
}

bool only_copies(const CacheWriteProblem& problem, const Capabilities& /*cpu*/) {
  return !problem.converts();
}

bool supports_conversion(const CacheWriteProblem& problem, const Capabilities& /*cpu*/) {
  return problem.converts() && is_vector_dtype(problem.tokens[0].dtype()) &&
         is_vector_dtype(problem.tokens[1].dtype());
}

Config write_config(const CacheWriteProblem& problem, const Capabilities& cpu) {
  const auto& [k, v] = problem.tokens;
  const auto elements = static_cast<double>(element_count(k.shape()) + element_count(v.shape()));
  return {{"threads", useful_threads(cpu.threads, elements)}};
}

}  // namespace

constinit const simd::Chooser<Problem> kCpuAttention{
    {GATHEROPS_KERNEL(kCpuAttention, attention_decode), .runs_on = simd::has_vectors,
     .supports = supports_decode, .configure = attention_config},
    {GATHEROPS_KERNEL(kCpuAttention, attention_bf16_fast), .runs_on = simd::has_bfloat16,
     .supports = supports_bf16_fast, .by_default = simd::has_fast_bfloat16,
     .configure = attention_config},
    {GATHEROPS_KERNEL(kCpuAttention, attention_bf16), .runs_on = simd::has_bfloat16,
     .supports = supports_bf16, .by_default = simd::has_fast_bfloat16,
     .configure = attention_config},
    {GATHEROPS_KERNEL(kCpuAttention, attention_mixed), .runs_on = simd::has_vectors,
     .supports = supports_mixed, .configure = attention_config},
    {GATHEROPS_KERNEL(kCpuAttention, attention_prefill), .runs_on = simd::has_vectors,
     .supports = supports_prefill, .configure = attention_config},
    {GATHEROPS_KERNEL(kCpuAttention, attention_reference)},
};

constinit const simd::Chooser<BackwardProblem> kCpuAttentionBackward{
    {GATHEROPS_KERNEL(kCpuAttentionBackward, attention_backward_bf16),
     .runs_on = simd::has_bfloat16, .supports = supports_bf16_strips,
     .by_default = simd::has_fast_bfloat16, .configure = strips_config},
    {GATHEROPS_KERNEL(kCpuAttentionBackward, attention_backward_strips),
     .runs_on = simd::has_vectors, .supports = supports_strips, .configure = strips_config},
    {GATHEROPS_KERNEL(kCpuAttentionBackward, attention_backward_reference)},
};

constinit const simd::Chooser<MergeCall> kCpuMerge{
    {GATHEROPS_KERNEL(kCpuMerge, merge_simd), .runs_on = simd::has_vectors,
     .supports = supports_merge},
    {GATHEROPS_KERNEL(kCpuMerge, merge_reference)},
};

constinit const simd::Chooser<MergeBackwardCall> kCpuMergeBackward{
    {GATHEROPS_KERNEL(kCpuMergeBackward, merge_backward_simd), .runs_on = simd::has_vectors,
     .supports = supports_merge},
    {GATHEROPS_KERNEL(kCpuMergeBackward, merge_backward_reference)},
};

constinit const simd::Chooser<CacheWriteProblem> kCpuCacheWrite{
    {GATHEROPS_KERNEL(kCpuCacheWrite, write_kv_cache_copy), .supports = only_copies,
     .configure = write_config},
    {GATHEROPS_KERNEL(kCpuCacheWrite, write_kv_cache_simd), .runs_on = simd::has_vectors,
     .supports = supports_conversion, .configure = write_config},
    {GATHEROPS_KERNEL(kCpuCacheWrite, write_kv_cache_reference), .configure = write_config},
};

constinit const simd::Chooser<AppendCall> kCpuAppendPlan{
    {GATHEROPS_KERNEL(kCpuAppendPlan, plan_append_reference)},
};

}  // namespace gatherops::attend
