// The front end of the three attention calls: checks the arguments, and hands them to a
// chooser.

#include "gatherops/attention.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <variant>

#include "core/element.h"
#include "core/views.h"
#include "frontend/dispatcher.h"
#include "ops/attention/cpu/choose.h"
#include "ops/attention/cuda/choose.h"
#include "ops/attention/sequences.h"

namespace gatherops {
namespace attend {
namespace {

template <class Void>
BasicTensorView<Void> with_samples(const BasicTensorView<Void>& view, int rank) {
  return view.rank() == rank ? view : as_one_sample(view);
}

/// What a call's q, k and v look like: their rank, and their shapes as errors spell them.
struct Form {
  int q_rank;
  int kv_rank;
  std::string_view q;
  std::string_view k;
  std::string_view v;
};

Call check_tensors(Checker& check, const Form& form, const Argument& q, const Argument& k,
                   const Argument& v, const MutableTensorView& output) {
  for (const Argument& input : {q, k, v}) check.input(input);
  check.output({"output", output});
  check.floating(q);
  for (const Argument& other : {k, v}) check.same_dtype(other, q);
  check.same_dtype({"output", output}, q);
  check.rank(q, form.q_rank, form.q);
  check.rank(k, form.kv_rank, form.k);
  check.rank(v, form.kv_rank, form.v);

  const Index heads = q.view.shape()[form.q_rank - 2];
  const Index channels = q.view.shape()[form.q_rank - 1];
  const Index kv_heads = k.view.shape()[form.kv_rank - 2];
  const Index value_channels = v.view.shape()[form.kv_rank - 1];
  Dims keys = without_last(k.view.shape());
  if (form.q_rank == 4) keys[0] = q.view.shape()[0];
  check.shape(k, with_last(keys, channels), form.k);
  check.shape(v, with_last(keys, value_channels), form.v);
  check.shape({"output", output}, with_last(without_last(q.view.shape()), value_channels),
              "q's, with Dv last,");
  if (kv_heads == 0 ? heads != 0 : heads % kv_heads != 0) {
    check.fail("q must have a multiple of the ", kv_heads, " heads of ", k.name, ", got ", heads);
  }
  return {.q = with_samples(q.view, 4),
          .k = with_samples(k.view, 4),
          .v = with_samples(v.view, 4),
          .output = with_samples(output, 4),
          .dense = form.q_rank == 4,
          .batch = q.view.shape()[0]};
}

/// Without it, each token is a sequence.
void check_cu_seqlens_q(Checker& check, const TensorView& offsets, Call& call) {
  check.index_vector({"cu_seqlens_q", offsets}, "[B + 1]");
  if (offsets.empty()) check.fail("cu_seqlens_q must have shape [B + 1], got [0]");
  call.tables.cu_seqlens_q = offsets;
  call.batch = offsets.shape()[0] - 1;
}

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

void read_window(const Checker& check, const AttentionOptions& options, Call& call) {
  const auto side = [&](const std::optional<Index>& size) {
    if (size && *size < 0) check.fail("window must have no negative side, got ", *size);
    return std::min(size.value_or(kFar), kFar);
  };
  call.left = side(options.window.left);
  call.right = side(options.window.right);
  if (options.causal.value_or(false)) call.right = 0;
}

void read_scaling(const Checker& check, const AttentionOptions& options, Call& call) {
  using Limits = std::numeric_limits<float>;
  const auto channels = static_cast<double>(std::max<Index>(call.q.shape()[3], 1));
  call.scale = options.scale.value_or(1 / std::sqrt(channels));
  if (!(std::abs(call.scale) <= Limits::max())) {
    check.fail("scale must be finite, got ", call.scale);
  }
  call.softcap = options.softcap;
  if (options.softcap &&
      !(*options.softcap >= Limits::min() && *options.softcap <= Limits::max())) {
    check.fail("softcap must be positive and finite, got ", *options.softcap);
  }
}

void check_q_offset(Checker& check, const AttentionOptions& options, Call& call) {
  if (const auto* tensor = std::get_if<TensorView>(&options.q_offset)) {
    check.input({"q_offset", *tensor});
    check.index({"q_offset", *tensor});
    call.tables.q_offsets = check.broadcast({"q_offset", *tensor}, {call.batch}, "[B]");
  } else if (const auto* number = std::get_if<Index>(&options.q_offset)) {
    if (*number < -kFarthest || *number > kFarthest) {
      check.fail("q_offset must be within 2^58 of zero, got ", *number);
    }
    call.q_offset = *number;
  }
}

void check_per_head(Checker& check, const AttentionOptions& options, Call& call) {
  const Index heads = call.q.shape()[2];
  if (options.alibi_slopes) {
    const Argument slopes{"alibi_slopes", *options.alibi_slopes};
    check.input(slopes);
    check.floating(slopes);
    const Dims each{call.batch, heads};
    check.shape(slopes, slopes.view.rank() == 2 ? each : Dims{heads}, "[H] or [B, H]");
    call.slopes = check.broadcast(slopes, each, "[B, H]");
  }
  if (options.sinks) {
    const Argument sinks{"sinks", *options.sinks};
    check.input(sinks);
    check.floating(sinks);
    check.shape(sinks, {heads}, "[H]");
    call.sinks = sinks.view;
  }
}

/// The mask as [samples, tokens, heads, keys]. Outside the dense call it may have more keys.
TensorView stretch_mask(const Checker& check, const TensorView& mask, const Call& call,
                        Index keys) {
  const Dims& q = call.q.shape();
  if (call.dense) {
    return transposed(check.broadcast({"mask", mask}, {q[0], q[2], q[1], keys}, "[B, H, Sq, Sk]"),
                      1, 2);
  }
  if (mask.rank() > 0) keys = std::max(keys, mask.shape()[mask.rank() - 1]);
  return as_one_sample(check.broadcast({"mask", mask}, {q[1], q[2], keys}, "[T, H, keys]"));
}

void check_options(Checker& check, const AttentionOptions& options, const TensorView& q,
                   Call& call) {
  read_window(check, options, call);
  read_scaling(check, options, call);
  check_q_offset(check, options, call);
  check_per_head(check, options, call);
  if (options.mask) {
    check.input({"mask", *options.mask});
    const DType dtype = options.mask->dtype();
    if (dtype != DType::kBool && !is_floating(dtype)) {
      check.fail_dtype("mask must be bool (True keeps) or floating (added), got ", dtype);
    }
  }
  if (options.lse) {
    check.output({"lse", *options.lse});
    check.dtype({"lse", *options.lse}, sum_dtype(q.dtype()));
    check.shape({"lse", *options.lse}, without_last(q.shape()), "q's, less the last axis,");
    call.lse = with_samples(*options.lse, 3);
  }
}

/// All but the values of the slopes and sinks, which stay on a GPU.
Problem make_problem(const Checker& check, const Context& context, const Call& call,
                     const std::optional<TensorView>& mask) {
  Problem problem{.heads = call.q.shape()[2],
                  .kv_heads = call.k.shape()[2],
                  .channels = call.q.shape()[3],
                  .value_channels = call.v.shape()[3],
                  .q = HeadRows(call.q),
                  .k = HeadRows(call.k),
                  .v = HeadRows(call.v),
                  .output = MutableHeadRows(call.output),
                  .lse = std::optional<MutableHeadRows>(call.lse),
                  .left = call.left,
                  .right = call.right,
                  .scale = call.scale,
                  .softcap = call.softcap};
  read_sequences(check, context, call, problem);
  if (mask && call.batch > 0) {
    const Index keys = std::ranges::max(problem.sequences, {}, &Sequence::keys).keys;
    problem.mask = HeadRows(stretch_mask(check, *mask, call, keys));
  }
  return problem;
}

bool writes_nothing(const Call& call) {
  return call.output.empty() && (!call.lse || call.lse->empty());
}

void run_on_gpu(const Checker& check, Dispatcher& dispatcher, const Context& context, Call& call,
                const std::optional<TensorView>& mask) {
  const Index rows = call.q.shape()[1] * call.q.shape()[2];
  if (std::max({rows, call.batch, call.most_keys(), call.k.shape()[1]}) > kMaxCudaCount) {
    check.fail("a GPU call must have at most 2^29 sequences, tokens times heads, and keys, got ",
               call.batch, ", ", rows, " and ", call.most_keys());
  }
  if (std::max(call.q.shape()[3], call.v.shape()[3]) > kMaxCudaCount) {
    check.fail("a GPU call must have heads of at most 2^29 channels, got ", call.q.shape()[3],
               " and ", call.v.shape()[3]);
  }
  if (check.reads_indices(context)) make_problem(check, context, call, mask);
  if (call.batch == 0) return;
  if (mask)
    call.mask = stretch_mask(check, *mask, call,
                             call.dense          ? call.most_keys()
                             : mask->rank() == 0 ? 1
                                                 : 0);
  if (writes_nothing(call)) return;
  dispatcher.run(kCudaAttention, call);
}

void run(Checker& check, const Context& context, Call& call, const TensorView& q,
         const AttentionOptions& options) {
  check_options(check, options, q, call);
  Dispatcher dispatcher(check, context);
  if (call.dense && writes_nothing(call)) {
    // Its batch may be huge, and there is no table to check.
    if (options.mask && call.batch > 0) stretch_mask(check, *options.mask, call, call.k.shape()[1]);
    return;
  }
  if (check.on_gpu()) return run_on_gpu(check, dispatcher, context, call, options.mask);

  Problem problem = make_problem(check, context, call, options.mask);
  if (writes_nothing(call)) return;
  if (call.slopes) problem.slopes = load_numbers(*call.slopes);
  if (call.sinks) problem.sinks = load_numbers(*call.sinks);
  dispatcher.run(kCpuAttention, problem);
}

}  // namespace
}  // namespace attend

void attention(const Context& context, const TensorView& q, const TensorView& k,
               const TensorView& v, const MutableTensorView& output,
               const AttentionOptions& options) {
  constexpr attend::Form kForm{4, 4, "[B, Sq, H, D]", "[B, Sk, Hkv, D]", "[B, Sk, Hkv, Dv]"};
  Checker check("attention");
  attend::Call call = check_tensors(check, kForm, {"q", q}, {"k", k}, {"v", v}, output);
  attend::run(check, context, call, q, options);
}

void varlen_attention(const Context& context, const TensorView& q, const TensorView& k,
                      const TensorView& v, const TensorView& cu_seqlens_q,
                      const TensorView& cu_seqlens_k, const MutableTensorView& output,
                      const AttentionOptions& options) {
  constexpr attend::Form kForm{3, 3, "[T, H, D]", "[Tk, Hkv, D]", "[Tk, Hkv, Dv]"};
  Checker check("varlen_attention");
  attend::Call call = check_tensors(check, kForm, {"q", q}, {"k", k}, {"v", v}, output);
  attend::check_cu_seqlens_q(check, cu_seqlens_q, call);
  check.index_vector({"cu_seqlens_k", cu_seqlens_k}, "[B + 1]");
  check.shape({"cu_seqlens_k", cu_seqlens_k}, {call.batch + 1}, "[B + 1]");
  call.tables.cu_seqlens_k = cu_seqlens_k;
  attend::run(check, context, call, q, options);
}

void paged_attention(const Context& context, const TensorView& q, const PagedKv& kv,
                     const std::optional<TensorView>& cu_seqlens_q, const MutableTensorView& output,
                     const AttentionOptions& options) {
  constexpr attend::Form kForm{3, 4, "[T, H, D]", "[blocks, page, Hkv, D]",
                               "[blocks, page, Hkv, Dv]"};
  Checker check("paged_attention");
  // A wrong default would pass every decode test, and leak the future in prefill.
  if (!options.causal) check.fail("causal must be given, got no value");
  attend::Call call = check_tensors(check, kForm, {"q", q}, {"k_cache", kv.k_cache},
                                    {"v_cache", kv.v_cache}, output);
  if (cu_seqlens_q) attend::check_cu_seqlens_q(check, *cu_seqlens_q, call);
  attend::check_pages(check, kv, call);
  attend::run(check, context, call, q, options);
}

}  // namespace gatherops
