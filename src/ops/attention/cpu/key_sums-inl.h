// What the backward pass holds for each key: its copy, and its gradients, with channels in lanes.

#if defined(GATHEROPS_ATTENTION_CPU_KEY_SUMS_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef GATHEROPS_ATTENTION_CPU_KEY_SUMS_INL_H
#undef GATHEROPS_ATTENTION_CPU_KEY_SUMS_INL_H
#else
#define GATHEROPS_ATTENTION_CPU_KEY_SUMS_INL_H
#endif

#include <algorithm>
#include <utility>

#include "ops/attention/cpu/backward_plan.h"
#include "ops/attention/cpu/panels-inl.h"

HWY_BEFORE_NAMESPACE();
namespace gatherops::attend::HWY_NAMESPACE {

/// sums [keys, channels] += weights [keys, rows] * values [rows, channels], for a block of rows.
struct KeyProduct {
  const float* weights;  ///< In panels that are each [kTileKeys, kPanelWidth].
  const float* values;
  Index value_stride;
  float* sums;
  Index sum_stride;  ///< The channels, padded to whole vectors.
  Index keys;
  Index rows;
};

template <int kKeys, int kVectors>
HWY_INLINE void add_key_tile(const KeyProduct& product, Index first_key) {
  Tile<kKeys, kVectors> tile;
  const float* values = product.values;
  for (const Range panel : Parts({0, product.rows}, kPanelWidth)) {
    const float* weights = product.weights + panel.begin * kTileKeys + first_key * kPanelWidth;
    const float* const end = weights + panel.size();
    HWY_UNROLL(2)
    for (; weights != end; ++weights, values += product.value_stride) {
      tile.add_outer_product([&](int key) { return weights[key * kPanelWidth]; }, values);
    }
  }
  float* const to = product.sums + first_key * product.sum_stride;
  tile.for_each_row([&](int key, const auto& sums)
                        HWY_ATTR { add_to(to + key * product.sum_stride, sums); });
}

template <int kVectors>
HWY_NOINLINE void add_key_panel(const KeyProduct product) {
  // A narrow panel needs more keys to hide the latency of a multiply-add.
  constexpr int kKeys = kVectors == kPanelVectors ? kTileRows : 8;
  Index key = 0;
  for (; key + kKeys <= product.keys; key += kKeys) {
    // The sums of a long sequence lie beyond the L2 cache.
    for (Index next = key + kKeys; next < std::min(key + Index{2} * kKeys, product.keys); ++next)
      prefetch_bytes(product.sums + next * product.sum_stride, kVectors * sizeof(Floats));
    add_key_tile<kKeys, kVectors>(product, key);
  }
  for (; key + 2 <= product.keys; key += 2) add_key_tile<2, kVectors>(product, key);
  if (key < product.keys) add_key_tile<1, kVectors>(product, key);
}

HWY_INLINE void add_to_keys(KeyProduct product) {
  for (const Range columns : Parts({0, product.sum_stride}, kPanelWidth)) {
    with_constant<kPanelVectors>(columns.size() / kLanes,
                                 [&](auto vectors) HWY_ATTR { add_key_panel<vectors()>(product); });
    product.values += columns.size();
    product.sums += columns.size();
  }
}

/// One KV head's sums for one sequence: K's rows, and then V's.
class KeySums {
 public:
  KeySums(const BackwardProblem& problem, Index keys, float* data)
      : problem_(problem), keys_(keys), data_(data) {}

  static Index floats_per_key(const BackwardProblem& problem) {
    return round_up(problem.channels, kLanes) + round_up(problem.value_channels, kLanes);
  }

  [[nodiscard]] Index k_stride() const { return round_up(problem_.channels, kLanes); }
  [[nodiscard]] Index v_stride() const { return round_up(problem_.value_channels, kLanes); }
  [[nodiscard]] float* k(Index key) const { return data_ + key * k_stride(); }
  [[nodiscard]] float* v(Index key) const { return k(keys_) + key * v_stride(); }

  void clear(Range keys) const {
    std::fill(k(keys.begin), k(keys.end), 0.0F);
    std::fill(v(keys.begin), v(keys.end), 0.0F);
  }

  void write(const Sequence& sequence, Index kv_head, Range keys) const {
    const auto rows = [&](const MutableHeadRows& tensor) {
      return tensor.from(sequence.sample, sequence.first_key + keys.begin, kv_head);
    };
    if (problem_.grad_k)
      narrow_rows(k(keys.begin), k_stride(), rows(*problem_.grad_k), keys.size(), keys.size());
    if (problem_.grad_v)
      narrow_rows(v(keys.begin), v_stride(), rows(*problem_.grad_v), keys.size(), keys.size());
  }

 private:
  const BackwardProblem& problem_;
  Index keys_;
  float* data_;
};

/// One KV head's keys as dense floats, since every strip reads them again: K's rows, V's, and with
/// bfloat16 dot products K's again. V's and the last are then packed.
class KeyCopies {
 public:
  KeyCopies() = default;
  KeyCopies(const BackwardProblem& problem, const BackwardHead& head, bool packed, float* data)
      : head_(head),
        keys_(seen_by(problem, head)),
        stride_(tile_stride_for(problem)),
        packed_(packed),
        data_(data) {}

  static Index floats_for(const BackwardProblem& problem, const BackwardHead& head, bool packed) {
    return (packed ? 3 : 2) * seen_by(problem, head).size() * tile_stride_for(problem);
  }

  [[nodiscard]] const BackwardHead& head() const { return head_; }
  [[nodiscard]] float* k(Index key) const { return data_ + (key - keys_.begin) * stride_; }
  [[nodiscard]] float* v(Index key) const { return k(key + keys_.size()); }
  [[nodiscard]] float* k_for_scores(Index key) const {
    return packed_ ? v(key + keys_.size()) : k(key);
  }

  /// Copies those of `keys` that some row sees.
  void fill(const BackwardProblem& problem, Range keys) const {
    keys = intersect(keys, keys_);
    if (keys.empty()) return;
    const Sequence& sequence = problem.sequences[head_.sequence];
    for (const auto& [tensor, to] :
         {std::pair(&problem.k, k(keys.begin)), std::pair(&problem.v, v(keys.begin))})
      widen_rows(problem.from_key(*tensor, sequence, keys.begin, head_.kv_head), keys.size(),
                 keys.size(), to, stride_);
    for (Index key = keys.begin; packed_ && key < keys.end; ++key) {
      pack_row(k(key), problem.channels, k_for_scores(key));
      pack_row(v(key), problem.value_channels, v(key));
    }
  }

 private:
  static Range seen_by(const BackwardProblem& problem, const BackwardHead& head) {
    return keys_of_rows(problem, problem.sequences[head.sequence], {0, head.rows});
  }

  BackwardHead head_{};
  Range keys_{};
  Index stride_ = 0;
  bool packed_ = false;
  float* data_ = nullptr;
};

}  // namespace gatherops::attend::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
