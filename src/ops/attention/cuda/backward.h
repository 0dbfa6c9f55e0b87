#pragma once

// What the CUDA backward kernels share. A first launch finds each row's softmax and delta. Then
// blocks that own rows sum the gradient of q, and blocks that own keys those of K and V. That takes
// seven products in place of five, but no atomics, so the bits repeat.

#include <numbers>

#include "ops/attention/cuda/work.h"

namespace gatherops::attend {

/// A weight is e^(score - origin) * inverse_sum, and its score's gradient
/// weight * ((dP - delta) + grad_lse).
template <class Real>
struct RowState {
  Real origin;
  Real inverse_sum;
  Real delta;
  Real grad_lse;
  RowSeed seed;
};

/// The same for plain scores on tensor cores, where a weight takes one multiply-add:
/// 2^(less_far(dot, far_dot) * scale * log2(e) - exponent_origin).
struct PlainState {
  float exponent_origin;
  /// 0; or the dot product at an origin so far out that the exponent's rounding would show.
  float far_dot;
  float delta;  ///< Less the LSE's gradient: in 16 bits, the output's rounding is the larger error.
};

GATHEROPS_DEVICE PlainState plain_state(const RowState<float>& state, float inverse_scale) {
  const bool is_far = std::fabs(state.origin) > 0x1p12F;
  const float log_sum = state.inverse_sum == 0 ? 0 : -fast_log2(state.inverse_sum);
  return {(is_far ? 0 : state.origin) * std::numbers::log2e_v<float> + log_sum,
          is_far ? state.origin * inverse_scale : 0, state.delta - state.grad_lse};
}

/// A row's largest dot product was rounded otherwise for its origin, so anything near counts as it.
GATHEROPS_DEVICE float less_far(float dot, float far_dot) {
  const float gap = dot - far_dot;
  return far_dot != 0 && gap > -0x1p-21F * std::fabs(far_dot) ? 0 : gap;
}

struct BackwardArguments : KernelArguments {
  View<4> grad_output;
  View<3> grad_lse;
  View<4> grad_q;
  View<4> grad_k;
  View<4> grad_v;
  void* row_states;  ///< [samples, tokens, heads]
};

template <class Real>
GATHEROPS_DEVICE RowState<Real>& state_of(const BackwardArguments& a, const Work& work,
                                          const QueryRow& row) {
  const Index at = (Index{work.sample} * a.tokens + row.token) * a.kv_heads * a.group + row.head;
  return static_cast<RowState<Real>*>(a.row_states)[at];
}

/// A tile of one sequence's keys, from `key_begin` up to `key_end`, and the rows that see them.
struct KeyWork : Work {
  int row_begin;
  int row_end;
};

/// For each sample, or for all of them when they are packed, and for each KV head.
template <int kTileKeys>
constexpr Index key_slots(const KernelArguments& a) {
  return a.dense ? ceil_div(a.most_keys, kTileKeys) : a.most_keys / kTileKeys + a.batch;
}

template <int kTileKeys>
Index key_block_count(const KernelArguments& a) {
  return key_slots<kTileKeys>(a) * a.kv_heads * (a.dense ? a.batch : 1);
}

/// Has no keys for a spare block. Under a causal mask the first tiles are the longest.
template <int kTileKeys>
GATHEROPS_DEVICE KeyWork find_key_work(const KernelArguments& a, int block) {
  const SlotOfStream dealt = deal_block(a, block, static_cast<int>(key_slots<kTileKeys>(a)));
  const auto [b, tile] =
      a.dense ? TileOfSequence{dealt.sample, dealt.slot}
              : find_slot<kTileKeys>(a.cu_seqlens_k, a.batch, a.most_keys, 1, dealt.slot);
  KeyWork work{a.group > 0 ? whole_sequence(a, b) : Work{}, 0, 0};
  work.sample = a.dense ? b : 0;
  work.kv_head = dealt.kv_head;
  if (work.rows == 0) {  // Its keys still get zeros.
    work.first_key = a.dense ? 0 : clamped(a.cu_seqlens_k.index(b), 0, a.most_keys);
    work.keys = a.dense ? a.most_keys
                        : clamped(a.cu_seqlens_k.index(b + 1), work.first_key, a.most_keys) -
                              work.first_key;
  }
  work.key_begin = clamped(Index{tile} * kTileKeys, 0, work.keys);
  work.key_end = clamped((Index{tile} + 1) * kTileKeys, work.key_begin, work.keys);
  const int queries = work.rows == 0 ? 0 : work.rows / a.group;
  work.row_begin = clamped(Index{work.key_begin} - work.end_seen + 1, 0, queries) * a.group;
  work.row_end = clamped(Index{work.key_end} - work.first_seen, 0, queries) * a.group;
  return work;
}

GATHEROPS_DEVICE bool sees(const Work& work, const QueryRow& row, int key) {
  return row.exists && key >= std::max(work.key_begin, row.query + work.first_seen) &&
         key < std::min(work.key_end, row.query + work.end_seen);
}

template <class Real>
struct Score {
  Real value;  ///< -inf if it is masked.
  Real slope;  ///< Of the softcap.
};

template <class Real>
GATHEROPS_DEVICE Score<Real> score_of(const KernelArguments& a, const Work& work,
                                      const QueryRow& row, int key, Real dot) {
  if (!sees(work, row, key)) return {-kInfinity<Real>, 0};
  Score<Real> score{dot * static_cast<Real>(a.scale), 1};
  if (a.softcap > 0) {
    const Real ratio = std::tanh(score.value / static_cast<Real>(a.softcap));
    score = {static_cast<Real>(a.softcap) * ratio, 1 - ratio * ratio};
  }
  score.value = add_biases(a, work, row, key, score.value);
  return score;
}

/// What dropout multiplies a weight by.
template <class Real>
GATHEROPS_DEVICE Real dropout_factor(const KernelArguments& a, RowSeed seed, int key) {
  if (!a.dropout.active()) return 1;
  return a.dropout.keeps(seed, key) ? static_cast<Real>(a.dropout.keep_scale) : 0;
}

template <class Real>
struct ScoreGradient {
  Real weight;      ///< After dropout: multiplies dO, for V's gradient.
  Real grad_score;  ///< Multiplies K and q, and still needs the scale.
};

/// From q · k and dO · v, with every option.
template <class Real>
GATHEROPS_DEVICE ScoreGradient<Real> score_gradient(const KernelArguments& a, const Work& work,
                                                    const QueryRow& row, int key,
                                                    const RowState<Real>& state, Real dot,
                                                    Real grad_weight) {
  const Score<Real> score = score_of(a, work, row, key, dot);
  if (score.value == -kInfinity<Real>) return {0, 0};
  // A huge score may round otherwise than it did for the origin.
  const Real exponent = score.value > state.origin ? 0 : score.value - state.origin;
  const Real weight = std::exp(exponent) * state.inverse_sum;
  const Real factor = dropout_factor<Real>(a, state.seed, key);
  return {weight * factor,
          weight * (grad_weight * factor - state.delta + state.grad_lse) * score.slope};
}

/// Fills the rows' states, writes the sinks' gradient, and clears the packed keys outside every
/// sequence. With `trusts_results`, states come from the forward call's results where those are
/// precise enough.
BackwardArguments start_backward(Queue& queue, const BackwardCall& call, bool trusts_results);
/// Checks the offsets of a packed call, as OffsetGuard describes.
void finish_backward(const Queue& queue, const BackwardCall& call);

}  // namespace gatherops::attend
