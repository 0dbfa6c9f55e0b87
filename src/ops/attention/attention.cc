// The front end of the three attention calls: checks the arguments, and hands them to a
// chooser.

#include "gatherops/attention.h"

#include "frontend/dispatcher.h"
#include "ops/attention/arguments.h"
#include "ops/attention/cache_format.h"
#include "ops/attention/cpu/choose.h"
#include "ops/attention/cuda/choose.h"

namespace gatherops {
namespace attend {
namespace {

void check_pages(Checker& check, const PagedKv& kv, Call& call) {
  check.index_vector({"kv_lens", kv.kv_lens}, "[B]");
  check.shape({"kv_lens", kv.kv_lens}, {call.batch}, "[B], where B is T without cu_seqlens_q,");
  const Argument table{"block_table", kv.block_table};
  check.input(table);
  check.index(table);
  check.rank(table, 2, "[B, pages]");
  check.shape(table, {call.batch, kv.block_table.shape()[1]}, "[B, pages]");
  if (const Index page_size = kv.k_cache.shape()[1]; page_size < 1) {
    check.fail("k_cache must have a page size of at least 1, got ", page_size);
  }
  call.tables.block_table = kv.block_table;
  call.tables.kv_lens = kv.kv_lens;
}

bool writes_nothing(const Call& call) {
  return call.output.empty() && (!call.lse || call.lse->empty());
}

void run(Checker& check, const Context& context, Call& call, const TensorView& q,
         const AttentionOptions& options) {
  check_options(check, options, call);
  if (options.lse) {
    check.output({"lse", *options.lse});
    check_like_lse(check, {"lse", *options.lse}, q);
    call.lse = with_samples(*options.lse, 3);
  }
  Dispatcher dispatcher(check, context);
  if (call.dense && writes_nothing(call)) {
    // Its batch may be huge, and there is no table to check.
    if (options.mask && call.batch > 0) stretch_mask(check, *options.mask, call, call.k.shape()[1]);
    return;
  }
  if (check.on_gpu()) {
    prepare_for_gpu(check, context, options.mask, call);
    if (call.batch > 0 && !writes_nothing(call)) dispatcher.run(kCudaAttention, call);
    return;
  }
  const Problem problem = make_problem(check, context, call, options.mask);
  if (!writes_nothing(call)) dispatcher.run(kCpuAttention, problem);
}

}  // namespace
}  // namespace attend

void attention(const Context& context, const TensorView& q, const TensorView& k,
               const TensorView& v, const MutableTensorView& output,
               const AttentionOptions& options) {
  Checker check("attention");
  attend::Call call =
      check_tensors(check, attend::kDenseForm, {"q", q}, {"k", k}, {"v", v}, output);
  attend::run(check, context, call, q, options);
}

void varlen_attention(const Context& context, const TensorView& q, const TensorView& k,
                      const TensorView& v, const TensorView& cu_seqlens_q,
                      const TensorView& cu_seqlens_k, const MutableTensorView& output,
                      const AttentionOptions& options) {
  Checker check("varlen_attention");
  attend::Call call =
      check_tensors(check, attend::kPackedForm, {"q", q}, {"k", k}, {"v", v}, output);
  attend::check_cu_seqlens_q(check, cu_seqlens_q, call);
  attend::check_cu_seqlens_k(check, cu_seqlens_k, call);
  attend::run(check, context, call, q, options);
}

void paged_attention(const Context& context, const TensorView& q, const PagedKv& kv,
                     const std::optional<TensorView>& cu_seqlens_q, const MutableTensorView& output,
                     const AttentionOptions& options) {
  constexpr attend::Form kForm{
      3, 4, "[T, H, D]", "[blocks, page, Hkv, D]", "[blocks, page, Hkv, Dv]", true};
  Checker check("paged_attention");
  // A wrong default would pass every decode test, and leak the future in prefill.
  if (!options.causal) check.fail("causal must be given, got no value");
  attend::Call call = check_tensors(check, kForm, {"q", q}, {"k_cache", kv.k_cache},
                                    {"v_cache", kv.v_cache}, output);
  if (cu_seqlens_q) attend::check_cu_seqlens_q(check, *cu_seqlens_q, call);
  attend::check_pages(check, kv, call);
  call.k_scale = attend::check_scale(check, context, "k_scale", kv.k_scale, q, kv.k_cache);
  call.v_scale = attend::check_scale(check, context, "v_scale", kv.v_scale, q, kv.v_cache);
  attend::run(check, context, call, q, options);
}

}  // namespace gatherops
