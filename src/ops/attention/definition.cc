// Attention's choosers, and the calls around it. Attention itself has a binding of its own.

#include "frontend/kernel_list.h"
#include "frontend/op_def.h"
#include "gatherops/attention.h"
#include "ops/attention/cpu/choose.h"
#include "ops/attention/cuda/choose.h"
#include "registry/operators.h"

namespace gatherops {
namespace {

void run_write_kv_cache(const Context& context, Frame& frame) {
  const auto scale = [&](std::string_view for_each_head, std::string_view for_all) -> CacheScale {
    if (const auto each = frame.optional_tensor(for_each_head)) return TensorView(*each);
    return frame.get<double>(for_all);
  };
  write_kv_cache(context, frame.tensor("k"), frame.tensor("v"), frame.tensor("k_cache"),
                 frame.tensor("v_cache"), frame.tensor("slots"), scale("k_scales", "k_scale"),
                 scale("v_scales", "v_scale"));
}

void run_write_with_token_scales(const Context& context, Frame& frame) {
  write_kv_cache(context, frame.tensor("k"), frame.tensor("v"), frame.tensor("k_cache"),
                 frame.tensor("v_cache"), frame.tensor("slots"),
                 TokenScales{frame.tensor("k_scale"), frame.tensor("v_scale")});
}

void run_merge(const Context& context, Frame& frame) {
  merge_attention(context, frame.tensor("out_a"), frame.tensor("lse_a"), frame.tensor("out_b"),
                  frame.tensor("lse_b"), frame.result("out", frame.tensor("out_a").shape()),
                  frame.result("lse", frame.tensor("lse_a").shape()));
}

void run_merge_backward(const Context& context, Frame& frame) {
  const auto gradient = [&](std::string_view name) {
    return frame.result(name, frame.tensor(name).shape());
  };
  merge_attention_backward(
      context, frame.tensor("out_a"), frame.tensor("lse_a"), frame.tensor("out_b"),
      frame.tensor("lse_b"), {frame.tensor("grad_out"), frame.tensor("grad_lse")},
      {gradient("out_a"), gradient("lse_a"), gradient("out_b"), gradient("lse_b")});
}

void run_append_plan(const Context& context, Frame& frame) {
  const auto size = [&](std::string_view name) { return frame.get<std::int64_t>(name); };
  const TensorView lengths = frame.tensor("cache_seqlens");
  const Index batch = size_at(lengths, 0);
  const auto angles = [&](std::string_view name) -> attend::AngleRows {
    const TensorView table = frame.tensor(name);
    return {table, frame.result(name, {batch, size("steps"), size_at(table, 1)})};
  };
  const Index tokens = checked_mul_add(batch, size("new_tokens")).value_or(0);
  attend::plan_cache_append(
      context, {.cache_seqlens = lengths,
                .block_table = frame.optional_tensor("block_table"),
                .angles = {angles("cos"), angles("sin")},
                .sizes = {size("queries"), size("new_tokens"), size("blocks"), size("page_size")},
                .slots = frame.result("slots", {tokens}),
                .kv_lens = frame.result("kv_lens", {batch}),
                .cu_seqlens_q = frame.result("cu_seqlens_q", {batch + 1}),
                .cache_rows = frame.result("cache_rows", {batch})});
}

}  // namespace

std::vector<OpDef> attention_calls() {
  using namespace param;  // NOLINT(google-build-using-namespace)
  const Parameters parts{tensor("out_a"), tensor("lse_a"), tensor("out_b"), tensor("lse_b")};
  return {
      {"write_kv_cache",
       {tensor("k"), tensor("v"), tensor("k_cache").written(), tensor("v_cache").written(),
        tensor("slots"), tensor("k_scales").optional().or_else("None"),
        tensor("v_scales").optional().or_else("None"), real("k_scale").or_else("1."),
        real("v_scale").or_else("1.")},
       {},
       run_write_kv_cache},
      {"write_kv_cache_and_scales",
       {tensor("k"), tensor("v"), tensor("k_cache").written(), tensor("v_cache").written(),
        tensor("slots"), tensor("k_scale").written(), tensor("v_scale").written()},
       {},
       run_write_with_token_scales},
      {"plan_cache_append",
       {tensor("cos"), tensor("sin"), tensor("cache_seqlens"), tensor("block_table").optional(),
        integer("steps").symbolic(), integer("queries").symbolic(),
        integer("new_tokens").symbolic(), integer("blocks").symbolic(),
        integer("page_size").symbolic()},
       {{"cos"},
        {"sin"},
        {"slots", DType::kInt64},
        {"kv_lens", DType::kInt64},
        {"cu_seqlens_q", DType::kInt64},
        {"cache_rows", DType::kInt64}},
       run_append_plan},
      {"merge_attention", parts, {{"out"}, {"lse"}}, run_merge},
      {"merge_attention_backward",
       Parameters{tensor("grad_out"), tensor("grad_lse")} + parts,
       {{"out_a"}, {"lse_a"}, {"out_b"}, {"lse_b"}},
       run_merge_backward},
  };
}

void attention_kernels(KernelList& list) {
  list.add("attention", attend::kCpuAttention, attend::kCudaAttention);
  list.add("attention_backward", attend::kCpuAttentionBackward, attend::kCudaAttentionBackward);
  list.add("merge_attention", attend::kCpuMerge, attend::kCudaMerge);
  list.add("merge_attention_backward", attend::kCpuMergeBackward, attend::kCudaMergeBackward);
  list.add("write_kv_cache", attend::kCpuCacheWrite, attend::kCudaCacheWrite);
  list.add("plan_cache_append", attend::kCpuAppendPlan, attend::kCudaAppendPlan);
}

}  // namespace gatherops
