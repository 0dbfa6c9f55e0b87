#pragma once

#include <array>
#include <limits>
#include <optional>

#include "cuda/queue.h"
#include "gatherops/attention.h"

// Arguments whose shapes are checked. Indices on the device have not been read.

namespace gatherops::attend {

/// Kernels count a sequence's keys, and a call's rows of queries, in 32 bits.
constexpr Index kMaxCudaCount = Index{1} << 29;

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
struct Checked {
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
  std::optional<double> softcap{};

  /// No sequence has more.
  [[nodiscard]] Index most_keys() const {
    if (!tables.block_table) return k.shape()[1];
    return checked_mul_add(tables.block_table->shape()[1], k.shape()[1])
        .value_or(kMaxCudaCount + 1);
  }
};

struct CacheWrite {
  std::array<TensorView, 2> tokens;  ///< K and V.
  std::array<MutableTensorView, 2> caches;
  TensorView slots;
};

/// FlashAttention marks a row that sees no key with +inf, where we use -inf.
template <class Real>
constexpr Real lse_of_part(Real lse) {
  return lse == std::numeric_limits<Real>::infinity() ? -lse : lse;
}

struct Merge {
  std::array<TensorView, 3> outs;  ///< The two parts, and the result.
  std::array<TensorView, 3> lses;
};

void cuda_attend(cuda::Queue& queue, const Checked& checked);
void cuda_write(cuda::Queue& queue, const CacheWrite& write);
void cuda_merge(cuda::Queue& queue, const Merge& merge);

}  // namespace gatherops::attend
