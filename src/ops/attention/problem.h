#pragma once

#include <optional>
#include <vector>

#include "core/arithmetic.h"
#include "core/element.h"
#include "core/head_rows.h"
#include "ops/attention/call.h"

namespace gatherops::attend {

/// The three calls differ only in how they fill these in.
struct Sequence {
  Index sample = 0;       ///< On the first axis of the tensors; 0 when sequences are packed.
  Index first_query = 0;  ///< On their second axis.
  Index queries = 0;
  Index first_key = 0;  ///< Likewise; or when paged, the place of its page 0 in Problem::pages.
  Index keys = 0;
  Index q_offset = 0;
};

/// A Call as the host reads it, with its tables checked. Tensors are [samples, tokens, heads,
/// columns].
struct Problem {
  Index heads;
  Index kv_heads;
  Index channels;
  Index value_channels;
  HeadRows q;
  HeadRows k;  ///< When paged, a block is a sample.
  HeadRows v;
  MutableHeadRows output;
  std::optional<MutableHeadRows> lse{};
  std::optional<HeadRows> mask{};  ///< Its columns are keys.

  std::vector<Sequence> sequences{};
  Index page_size = 0;  ///< 0 when not paged.
  /// Blocks, each within the cache. Only the pages that a query can see are here.
  std::vector<Index> pages{};

  Index left = kFar;  ///< The window, with `causal` folded in.
  Index right = kFar;
  double scale = 1;
  std::optional<double> softcap{};
  std::vector<double> slopes{};  ///< [B, H], or empty.
  std::vector<double> sinks{};   ///< [H], or empty.
  Dropout dropout{};
  Index seed = 0;
  Precision precision = Precision::kStrict;
  Scale k_scale{};
  Scale v_scale{};

  [[nodiscard]] DTypes dtypes() const { return {q.dtype(), k.dtype(), output.dtype()}; }
  /// How many query heads share a KV head.
  [[nodiscard]] Index group() const { return heads / kv_heads; }

  /// What a query head's dot products with the stored keys are multiplied by.
  [[nodiscard]] double scale_of(Index head) const {
    return scale * (k_scale.each ? k_scale.of(head / group()) : k_scale.all);
  }

  /// Likewise its sums of the stored values.
  [[nodiscard]] double value_scale_of(Index head) const {
    return v_scale.each ? v_scale.of(head / group()) : v_scale.all;
  }

  /// A seen key's own scale in K or V, or 1.
  [[nodiscard]] double token_scale_of(const Scale& of_cache, const Sequence& sequence, Index key,
                                      Index kv_head) const {
    if (!of_cache.per_token) return 1;
    return get(from_key(HeadRows(*of_cache.per_token), sequence, key, kv_head), 0, 0);
  }

  /// The keys that any of a run of queries can see, masks apart.
  [[nodiscard]] Range keys_seen(const Sequence& sequence, Range queries) const {
    if (queries.empty()) return {.begin = 0, .end = 0};
    return intersect({.begin = queries.begin + sequence.q_offset - left,
                      .end = queries.end + sequence.q_offset + right},
                     {.begin = 0, .end = sequence.keys});
  }

  [[nodiscard]] Range keys_seen(const Sequence& sequence) const {
    return keys_seen(sequence, {.begin = 0, .end = sequence.queries});
  }

  /// K or V from one seen key on, to the end of its page.
  [[nodiscard]] Rows from_key(const HeadRows& tensor, const Sequence& sequence, Index key,
                              Index kv_head) const {
    if (page_size == 0) return tensor.from(sequence.sample, sequence.first_key + key, kv_head);
    return tensor.from(pages[sequence.first_key + key / page_size], key % page_size, kv_head);
  }
};

/// Here the Problem's `output` has no data.
struct BackwardProblem : Problem {
  HeadRows grad_output;
  std::optional<HeadRows> grad_lse{};
  std::optional<MutableHeadRows> grad_q{};
  std::optional<MutableHeadRows> grad_k{};
  std::optional<MutableHeadRows> grad_v{};
  std::optional<MutableTensorView> grad_sinks{};
};

/// One row of a tensor that is indexed like q.
template <class Byte>
BasicRows<Byte> at_query(const BasicHeadRows<Byte>& tensor, const Sequence& sequence, Index query,
                         Index head) {
  return tensor.from(sequence.sample, sequence.first_query + query, head);
}

struct CacheWriteProblem : CacheWriteCall {
  std::vector<Index> checked_slots;
};

}  // namespace gatherops::attend
