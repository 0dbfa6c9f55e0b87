#pragma once

// What the CUDA backward kernels share. A first launch finds each row's softmax and delta. Then
// blocks that own rows sum the gradient of q, and blocks that own keys those of K and V. That takes
// seven products in place of five, but no atomics, so the bits repeat.

#include "ops/attention/cuda/work.h"

namespace gatherops::attend {

/// A weight is e^(score - origin) * inverse_sum, and its score's gradient weight * (dP - delta).
template <class Real>
struct RowState {
  Real origin;
  Real inverse_sum;
  Real delta;
  RowSeed seed;
};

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

template <int kTileKeys>
constexpr Index key_slots(const KernelArguments& a) {
  return a.dense ? ceil_div(a.most_keys, kTileKeys) * a.batch : a.most_keys / kTileKeys + a.batch;
}

/// Has no keys for a spare block. Under a causal mask the first tiles are the longest.
template <int kTileKeys>
GATHEROPS_DEVICE KeyWork find_key_work(const KernelArguments& a, int block) {
  const int slot = block / a.kv_heads;
  const auto [b, tile] = a.dense
                             ? TileOfSequence{slot % a.batch, slot / a.batch}
                             : find_slot<kTileKeys>(a.cu_seqlens_k, a.batch, a.most_keys, 1, slot);
  KeyWork work{a.group > 0 ? whole_sequence(a, b) : Work{}, 0, 0};
  work.sample = a.dense ? b : 0;
  work.kv_head = block % a.kv_heads;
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
  return {weight * factor, weight * (grad_weight * factor - state.delta) * score.slope};
}

/// Fills the rows' states, writes the sinks' gradient, and clears the packed keys outside every
/// sequence. With `trusts_results`, states come from the forward call's results where those are
/// precise enough.
BackwardArguments start_backward(Queue& queue, const BackwardCall& call, bool trusts_results);

}  // namespace gatherops::attend
