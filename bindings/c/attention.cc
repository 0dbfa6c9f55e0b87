#include "call.h"

namespace gatherops::c_api {
namespace {

enum class Keys : std::uint8_t { kDense, kPacked, kPaged };

void forbid_tables(const Call& call, const gatherops_attention_args& args, Keys keys) {
  if (keys == Keys::kDense) call.forbid("args.cu_seqlens_q", args.cu_seqlens_q);
  if (keys != Keys::kPacked) call.forbid("args.cu_seqlens_k", args.cu_seqlens_k);
  if (keys == Keys::kPaged) return;
  call.forbid("args.block_table", args.block_table);
  call.forbid("args.kv_lens", args.kv_lens);
  for (const gatherops_cache_scale& scale : {args.k_scale, args.v_scale}) {
    if (scale.all != nullptr || scale.each != nullptr)
      call.fail("args.k_scale and v_scale", "must be left out in this call");
  }
}

/// Zero cannot say whether a flag is false or was forgotten, which would leak the future in
/// prefill.
bool is_causal(const Call& call, const gatherops_attention_args& args, Keys keys) {
  if (args.causal != 0 && args.non_causal != 0)
    call.fail("args.causal and non_causal", "must not both be set");
  const bool may_see_future =
      args.cu_seqlens_q != nullptr || args.q_offset != nullptr || args.q_offsets != nullptr;
  if (keys == Keys::kPaged && may_see_future && args.causal == 0 && args.non_causal == 0)
    call.fail("args.causal or non_causal", "must be set with cu_seqlens_q or a q_offset");
  return args.causal != 0;
}

AttentionOptions options_of(const Call& call, const gatherops_attention_args& args, Keys keys) {
  forbid_tables(call, args, keys);
  AttentionOptions options{
      .causal = is_causal(call, args, keys),
      .mask = GATHEROPS_OPTIONAL(args.mask),
      .window = {value_at(args.window_left), value_at(args.window_right)},
      .scale = value_at(args.scale),
      .softcap = value_at(args.softcap),
      .alibi_slopes = GATHEROPS_OPTIONAL(args.alibi_slopes),
      .sinks = GATHEROPS_OPTIONAL(args.sinks),
      .lse = GATHEROPS_OPTIONAL(args.lse),
      .dropout_p = args.dropout_p,
      .precision = args.fast_precision != 0 ? Precision::kFast : Precision::kStrict};
  if (args.q_offset != nullptr) {
    call.forbid("args.q_offsets", args.q_offsets);
    options.q_offset = *args.q_offset;
  }
  if (args.q_offsets != nullptr) options.q_offset = TensorView(GATHEROPS_TENSOR(args.q_offsets));
  if (args.dropout_seed != 0) {
    call.forbid("args.dropout_seed_tensor", args.dropout_seed_tensor);
    options.dropout_seed = args.dropout_seed;
  }
  if (args.dropout_seed_tensor != nullptr)
    options.dropout_seed = TensorView(GATHEROPS_TENSOR(args.dropout_seed_tensor));
  return options;
}

CacheScale scale_of(const Call& call, std::string_view name, const gatherops_cache_scale& scale) {
  if (scale.each == nullptr) return scale.all != nullptr ? CacheScale(*scale.all) : CacheScale();
  if (scale.all != nullptr) call.fail(name, "must be a number or a tensor, got both");
  return TensorView(call.tensor(name, scale.each));
}

std::optional<AttentionResults> results_of(const Call& call, const gatherops_attention_args& args) {
  if (args.output == nullptr || args.lse == nullptr) return std::nullopt;
  return AttentionResults{GATHEROPS_TENSOR(args.output), GATHEROPS_TENSOR(args.lse)};
}

AttentionGradients wanted(const Call& call, const gatherops_attention_gradients& gradients) {
  return {GATHEROPS_OPTIONAL(gradients.q), GATHEROPS_OPTIONAL(gradients.k),
          GATHEROPS_OPTIONAL(gradients.v), GATHEROPS_OPTIONAL(gradients.sinks)};
}

}  // namespace
}  // namespace gatherops::c_api

// NOLINTBEGIN(google-build-using-namespace): C has no namespaces.
using namespace gatherops;
using namespace gatherops::c_api;
// NOLINTEND(google-build-using-namespace)

gatherops_status gatherops_attention(const gatherops_context* context,
                                     const gatherops_attention_args* given) {
  return guarded(__func__, context, [&](const Call& call) {
    const auto args = call.read("args", given);
    attention(call.context(), GATHEROPS_TENSOR(args.q), GATHEROPS_TENSOR(args.k),
              GATHEROPS_TENSOR(args.v), GATHEROPS_TENSOR(args.output),
              options_of(call, args, Keys::kDense));
  });
}

gatherops_status gatherops_varlen_attention(const gatherops_context* context,
                                            const gatherops_attention_args* given) {
  return guarded(__func__, context, [&](const Call& call) {
    const auto args = call.read("args", given);
    varlen_attention(call.context(), GATHEROPS_TENSOR(args.q), GATHEROPS_TENSOR(args.k),
                     GATHEROPS_TENSOR(args.v), GATHEROPS_TENSOR(args.cu_seqlens_q),
                     GATHEROPS_TENSOR(args.cu_seqlens_k), GATHEROPS_TENSOR(args.output),
                     options_of(call, args, Keys::kPacked));
  });
}

gatherops_status gatherops_paged_attention(const gatherops_context* context,
                                           const gatherops_attention_args* given) {
  return guarded(__func__, context, [&](const Call& call) {
    const auto args = call.read("args", given);
    const PagedKv kv{GATHEROPS_TENSOR(args.k),
                     GATHEROPS_TENSOR(args.v),
                     GATHEROPS_TENSOR(args.block_table),
                     GATHEROPS_TENSOR(args.kv_lens),
                     scale_of(call, "args.k_scale", args.k_scale),
                     scale_of(call, "args.v_scale", args.v_scale)};
    paged_attention(call.context(), GATHEROPS_TENSOR(args.q), kv,
                    GATHEROPS_OPTIONAL(args.cu_seqlens_q), GATHEROPS_TENSOR(args.output),
                    options_of(call, args, Keys::kPaged));
  });
}

gatherops_status gatherops_attention_backward(
    const gatherops_context* context, const gatherops_attention_args* given,
    const gatherops_attention_gradients* given_gradients) {
  return guarded(__func__, context, [&](const Call& call) {
    const auto args = call.read("args", given);
    const auto gradients = call.read("gradients", given_gradients);
    attention_backward(call.context(), GATHEROPS_TENSOR(args.q), GATHEROPS_TENSOR(args.k),
                       GATHEROPS_TENSOR(args.v),
                       {GATHEROPS_TENSOR(gradients.output), GATHEROPS_OPTIONAL(gradients.lse)},
                       wanted(call, gradients), options_of(call, args, Keys::kDense),
                       results_of(call, args));
  });
}

gatherops_status gatherops_varlen_attention_backward(
    const gatherops_context* context, const gatherops_attention_args* given,
    const gatherops_attention_gradients* given_gradients) {
  return guarded(__func__, context, [&](const Call& call) {
    const auto args = call.read("args", given);
    const auto gradients = call.read("gradients", given_gradients);
    varlen_attention_backward(
        call.context(), GATHEROPS_TENSOR(args.q), GATHEROPS_TENSOR(args.k),
        GATHEROPS_TENSOR(args.v), GATHEROPS_TENSOR(args.cu_seqlens_q),
        GATHEROPS_TENSOR(args.cu_seqlens_k),
        {GATHEROPS_TENSOR(gradients.output), GATHEROPS_OPTIONAL(gradients.lse)},
        wanted(call, gradients), options_of(call, args, Keys::kPacked), results_of(call, args));
  });
}

gatherops_status gatherops_write_kv_cache(const gatherops_context* context,
                                          const gatherops_write_kv_cache_args* given) {
  return guarded(__func__, context, [&](const Call& call) {
    const auto args = call.read("args", given);
    const CacheScale k_scale = scale_of(call, "args.k_scale", args.k_scale);
    const CacheScale v_scale = scale_of(call, "args.v_scale", args.v_scale);
    const auto write = [&](const auto&... scales) {
      write_kv_cache(call.context(), GATHEROPS_TENSOR(args.k), GATHEROPS_TENSOR(args.v),
                     GATHEROPS_TENSOR(args.k_cache), GATHEROPS_TENSOR(args.v_cache),
                     GATHEROPS_TENSOR(args.slots), scales...);
    };
    const auto* const tensor = std::get_if<TensorView>(&k_scale);
    if (tensor == nullptr || tensor->rank() != 3) return write(k_scale, v_scale);
    write(TokenScales{GATHEROPS_TENSOR(args.k_scale.each), GATHEROPS_TENSOR(args.v_scale.each)});
  });
}

gatherops_status gatherops_merge_attention(const gatherops_context* context,
                                           const gatherops_merge_attention_args* given) {
  return guarded(__func__, context, [&](const Call& call) {
    const auto args = call.read("args", given);
    merge_attention(call.context(), GATHEROPS_TENSOR(args.out_a), GATHEROPS_TENSOR(args.lse_a),
                    GATHEROPS_TENSOR(args.out_b), GATHEROPS_TENSOR(args.lse_b),
                    GATHEROPS_TENSOR(args.out), GATHEROPS_TENSOR(args.lse));
  });
}

gatherops_status gatherops_merge_attention_backward(
    const gatherops_context* context, const gatherops_merge_attention_args* given,
    const gatherops_merge_attention_args* given_gradients) {
  return guarded(__func__, context, [&](const Call& call) {
    const auto args = call.read("args", given);
    const auto gradients = call.read("gradients", given_gradients);
    merge_attention_backward(
        call.context(), GATHEROPS_TENSOR(args.out_a), GATHEROPS_TENSOR(args.lse_a),
        GATHEROPS_TENSOR(args.out_b), GATHEROPS_TENSOR(args.lse_b),
        {GATHEROPS_TENSOR(gradients.out), GATHEROPS_OPTIONAL(gradients.lse)},
        {GATHEROPS_TENSOR(gradients.out_a), GATHEROPS_TENSOR(gradients.lse_a),
         GATHEROPS_TENSOR(gradients.out_b), GATHEROPS_TENSOR(gradients.lse_b)});
  });
}
