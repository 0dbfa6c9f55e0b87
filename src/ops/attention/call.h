#pragma once

#include <algorithm>
#include <array>
#include <limits>
#include <optional>

#include "core/arithmetic.h"
#include "gatherops/attention.h"
#include "ops/attention/dropout.h"

// Arguments whose shapes are checked, on any device. Their indices have not been read.

namespace gatherops::attend {

/// Window sides are at most this, so that their sums with positions cannot overflow.
constexpr Index kFar = Index{1} << 60;
/// The largest length or q_offset.
constexpr Index kFarthest = Index{1} << 58;
/// CUDA kernels count a sequence's keys, and a call's rows of queries, in 32 bits.
constexpr Index kMaxCudaCount = Index{1} << 29;

/// A kernel takes each tensor's type from here, and says in its chooser which mixtures it supports.
struct DTypes {
  DType q;
  DType cache;  ///< Of K and V.
  DType output;
};

/// A cache's scale: one number, a tensor [Hkv], or a tensor [blocks, page, Hkv].
struct Scale {
  double all = 1;
  std::optional<TensorView> each{};
  std::optional<TensorView> per_token{};

  [[nodiscard]] bool is_one() const { return !each && !per_token && all == 1; }
  /// 1 if the scales are per token. The tensor must be on the CPU.
  [[nodiscard]] double of(Index kv_head) const;
};

template <class Real>
constexpr bool is_valid_scale(Real scale) {
  return scale >= std::numeric_limits<float>::min() && scale <= std::numeric_limits<float>::max();
}

/// The scale that a write chooses for a row with that largest finite magnitude.
constexpr float token_scale(float largest, float highest_stored) {
  const float scale = std::min(largest, std::numeric_limits<float>::max()) / highest_stored;
  return std::max(scale, std::numeric_limits<float>::min());
}

/// The three calls differ in which tables they have.
struct Tables {
  std::optional<TensorView> cu_seqlens_q{};
  std::optional<TensorView> cu_seqlens_k{};
  std::optional<TensorView> block_table{};
  std::optional<TensorView> kv_lens{};
  std::optional<TensorView> q_offsets{};  ///< [B]
};

/// Tensors are [samples, tokens, heads, columns], with one sample if sequences are packed. When
/// paged, a block is a sample.
struct Call {
  TensorView q;
  TensorView k;
  TensorView v;
  MutableTensorView output;
  bool dense;
  Tables tables{};
  Index batch = 0;
  std::optional<MutableTensorView> lse{};  ///< Without columns.
  std::optional<TensorView> mask{};        ///< Its columns are keys; one column serves all keys.
  std::optional<TensorView> slopes{};      ///< [B, H]
  std::optional<TensorView> sinks{};
  std::optional<Index> q_offset{};
  Index left = 0;  ///< The window, with `causal` folded in.
  Index right = 0;
  double scale = 1;
  Precision precision = Precision::kStrict;
  std::optional<double> softcap{};
  Dropout dropout{};
  Index seed = 0;
  std::optional<TensorView> seed_tensor{};  ///< In place of `seed`.
  Scale k_scale{};
  Scale v_scale{};

  [[nodiscard]] DTypes dtypes() const { return {q.dtype(), k.dtype(), output.dtype()}; }

  /// No sequence has more.
  [[nodiscard]] Index most_keys() const {
    if (!tables.block_table) return k.shape()[1];
    return checked_mul_add(tables.block_table->shape()[1], k.shape()[1])
        .value_or(kMaxCudaCount + 1);
  }
};

/// Tensors are laid out as in Call, whose `output` here has a shape and a dtype but no data.
struct BackwardCall : Call {
  TensorView grad_output;
  std::optional<TensorView> grad_lse{};
  std::optional<AttentionResults> results{};
  AttentionGradients gradients{};
};

struct CacheWriteCall {
  std::array<TensorView, 2> tokens;  ///< K and V.
  std::array<MutableTensorView, 2> caches;
  TensorView slots;
  std::array<Scale, 2> scales{};
  /// In place of `scales`, where the write chooses them. V has none if it is a part of K.
  std::array<std::optional<MutableTensorView>, 2> token_scales{};

  /// Whether K, or V, takes more than copying bits.
  [[nodiscard]] bool converts(int i) const {
    return tokens[i].dtype() != caches[i].dtype() || !scales[i].is_one();
  }
  [[nodiscard]] bool converts() const { return converts(0) || converts(1); }
};

/// FlashAttention marks a row that sees no key with +inf, where we use -inf.
template <class Real>
constexpr Real lse_of_part(Real lse) {
  return lse == std::numeric_limits<Real>::infinity() ? -lse : lse;
}

struct MergeCall {
  std::array<TensorView, 2> outs;
  std::array<TensorView, 2> lses;
  MutableTensorView out;
  MutableTensorView lse;
};

struct MergeBackwardCall {
  std::array<TensorView, 2> outs;
  std::array<TensorView, 2> lses;
  ResultGradients incoming;
  std::array<MutableTensorView, 2> grad_outs;
  std::array<MutableTensorView, 2> grad_lses;
};

}  // namespace gatherops::attend
