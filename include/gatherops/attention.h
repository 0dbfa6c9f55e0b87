#pragma once

#include <cstdint>
#include <optional>
#include <variant>

#include "gatherops/context.h"
#include "gatherops/tensor.h"

// Attention with no score matrix. B sequences, T packed tokens, H query heads, Hkv
// KV heads, D channels of Q and K, Dv of V. In grouped-query attention (GQA), query head h reads
// KV head h / (H / Hkv). All calls throw Error on bad arguments.

#pragma GCC visibility push(default)
namespace gatherops {

/// A query at position p sees keys p - left to p + right. An absent side has no limit.
struct Window {
  std::optional<std::int64_t> left{};
  std::optional<std::int64_t> right{};
};

enum class Precision : std::uint8_t {
  kStrict,  ///< A CPU keeps the softmax weights in float32.
  kFast,    ///< A CPU may round them to the data's 16 bits, as tensor cores do either way.
};

/// Scores go through scale, softcap, ALiBi and mask, and then the softmax. A query that sees no key
/// gives zeros and, without sinks, an LSE of -inf.
struct AttentionOptions {
  /// A query at position p sees no key after p. False if absent, but paged_attention requires it.
  std::optional<bool> causal{};
  /// Bool (true keeps) or additive. Broadcasts to [B, H, Sq, Sk]; in the packed and paged calls to
  /// [T, H, at least the most keys], indexed by position in the sequence.
  std::optional<TensorView> mask{};
  Window window{};
  /// Query i stands at position i + q_offset: one number, or [B]. By default keys - queries.
  std::variant<std::monostate, std::int64_t, TensorView> q_offset{};
  /// By default 1 / sqrt(D).
  std::optional<double> scale{};
  /// A score s becomes softcap * tanh(s / softcap).
  std::optional<double> softcap{};
  /// [H] or [B, H]: subtracts slope * |p - key's position|.
  std::optional<TensorView> alibi_slopes{};
  /// [H]: one more logit in each denominator, and in the LSE.
  std::optional<TensorView> sinks{};
  /// Receives each row's natural log-sum-exp: q's shape less the last axis, in float32 (float64
  /// beside float64 data).
  std::optional<MutableTensorView> lse{};
  /// The chance, from 0 to 1, that a weight is set to zero after the softmax. The others are
  /// divided by 1 - dropout_p. The LSE does not change.
  double dropout_p = 0;
  /// A number, or one index on q's device. Dropout needs it, and the same seed drops the same
  /// weights on any device, so give each forward call a new one.
  std::variant<std::monostate, std::int64_t, TensorView> dropout_seed{};
  Precision precision = Precision::kStrict;
};

/// q [B, Sq, H, D], k [B, Sk, Hkv, D], v [B, Sk, Hkv, Dv], output [B, Sq, H, Dv].
void attention(const Context& context, const TensorView& q, const TensorView& k,
               const TensorView& v, const MutableTensorView& output,
               const AttentionOptions& options = {});

/// Sequences packed along the first axis: q [T, H, D], k [Tk, Hkv, D], v [Tk, Hkv, Dv], output
/// [T, H, Dv]. Sequence b has the rows from cu_seqlens[b] up to cu_seqlens[b + 1].
void varlen_attention(const Context& context, const TensorView& q, const TensorView& k,
                      const TensorView& v, const TensorView& cu_seqlens_q,
                      const TensorView& cu_seqlens_k, const MutableTensorView& output,
                      const AttentionOptions& options = {});

/// The gradients of a loss with respect to a call's results. An absent `lse` is zero.
struct ResultGradients {
  TensorView output;
  std::optional<TensorView> lse{};
};

/// Where to write the gradients that are wanted. Each has its input's shape and dtype.
struct AttentionGradients {
  std::optional<MutableTensorView> q{};
  std::optional<MutableTensorView> k{};
  std::optional<MutableTensorView> v{};
  std::optional<MutableTensorView> sinks{};
};

/// What the forward call gave.
struct AttentionResults {
  TensorView output;
  TensorView lse;
};

/// The backward pass of attention, with the forward call's `options`; their `lse` is not used.
/// Tensor cores need the `results` to be fast. The other kernels find them again, unrounded.
void attention_backward(const Context& context, const TensorView& q, const TensorView& k,
                        const TensorView& v, const ResultGradients& incoming,
                        const AttentionGradients& gradients, const AttentionOptions& options = {},
                        const std::optional<AttentionResults>& results = {});

/// Likewise for varlen_attention. Rows of k and v outside every sequence get zeros.
void varlen_attention_backward(const Context& context, const TensorView& q, const TensorView& k,
                               const TensorView& v, const TensorView& cu_seqlens_q,
                               const TensorView& cu_seqlens_k, const ResultGradients& incoming,
                               const AttentionGradients& gradients,
                               const AttentionOptions& options = {},
                               const std::optional<AttentionResults>& results = {});

/// A value in a cache, times its scale, is the real value. A scale is positive: one number, or a
/// float32 tensor [Hkv] on the cache's device. An int8 cache needs one, and for others none is 1.
/// For reading, it may also be one of the TokenScales that a write chose.
using CacheScale = std::variant<std::monostate, double, TensorView>;

/// Keys and values in pages. Slots past kv_lens, unused table entries and pages wholly before the
/// window are never read. Both caches have q's dtype, or 8 bits, or 16 bits beside float32 queries.
struct PagedKv {
  TensorView k_cache;      ///< [blocks, page, Hkv, D]
  TensorView v_cache;      ///< [blocks, page, Hkv, Dv]
  TensorView block_table;  ///< [B, pages]: key j lies in block block_table[b][j / page]
  TensorView kv_lens;      ///< [B], the new tokens included
  CacheScale k_scale{};
  CacheScale v_scale{};
};

/// q [T, H, D] has one token a sequence, or those that `cu_seqlens_q` [B + 1] gives.
void paged_attention(const Context& context, const TensorView& q, const PagedKv& kv,
                     const std::optional<TensorView>& cu_seqlens_q, const MutableTensorView& output,
                     const AttentionOptions& options);

/// Copies token t of k [T, Hkv, D] and v [T, Hkv, Dv] to slot slots[t] = block * page + offset.
/// A negative slot is skipped, and a repeated one is an error. With a scale, or into a narrower
/// cache, values are divided by the scale and rounded to nearest even. In 8 bits, finite values
/// saturate; for an infinity or a NaN, float8 stores NaN and int8 is an error. As in latent
/// attention, v and v_cache may be the first channels of k and k_cache, with the same scale.
void write_kv_cache(const Context& context, const TensorView& k, const TensorView& v,
                    const MutableTensorView& k_cache, const MutableTensorView& v_cache,
                    const TensorView& slots, const CacheScale& k_scale = {},
                    const CacheScale& v_scale = {});

/// A scale for each token and head of an 8-bit cache: float32 [blocks, page, Hkv].
struct TokenScales {
  MutableTensorView k;
  MutableTensorView v;
};

/// The same write, which first stores the scale that maps each head's largest finite magnitude to
/// the largest value of the cache's dtype.
void write_kv_cache(const Context& context, const TensorView& k, const TensorView& v,
                    const MutableTensorView& k_cache, const MutableTensorView& v_cache,
                    const TensorView& slots, const TokenScales& scales);

/// Joins attention over two disjoint sets of keys. Outputs are [..., Dv] and LSEs [...]. A part
/// whose LSE is -inf, or +inf as FlashAttention gives for no keys, is left out.
void merge_attention(const Context& context, const TensorView& out_a, const TensorView& lse_a,
                     const TensorView& out_b, const TensorView& lse_b, const MutableTensorView& out,
                     const MutableTensorView& lse);

struct MergeGradients {
  MutableTensorView out_a;
  MutableTensorView lse_a;
  MutableTensorView out_b;
  MutableTensorView lse_b;
};

/// The backward pass of merge_attention. A part that was left out gets zeros.
void merge_attention_backward(const Context& context, const TensorView& out_a,
                              const TensorView& lse_a, const TensorView& out_b,
                              const TensorView& lse_b, const ResultGradients& incoming,
                              const MergeGradients& gradients);

}  // namespace gatherops
#pragma GCC visibility pop
