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

}  // namespace

std::vector<OpDef> attention_calls() {
  using namespace param;
  const Parameters parts{tensor("out_a"), tensor("lse_a"), tensor("out_b"), tensor("lse_b")};
  return {
      {"write_kv_cache",
       {tensor("k"), tensor("v"), tensor("k_cache").written(), tensor("v_cache").written(),
        tensor("slots"), tensor("k_scales").optional().or_else("None"),
        tensor("v_scales").optional().or_else("None"), real("k_scale").or_else("1."),
        real("v_scale").or_else("1.")},
       {},
       run_write_kv_cache},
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
}

}  // namespace gatherops
