// The gradients of K and V, summed with channels in lanes.

#if defined(GATHEROPS_ATTENTION_CPU_KEY_SUMS_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef GATHEROPS_ATTENTION_CPU_KEY_SUMS_INL_H
#undef GATHEROPS_ATTENTION_CPU_KEY_SUMS_INL_H
#else
#define GATHEROPS_ATTENTION_CPU_KEY_SUMS_INL_H
#endif

#include <algorithm>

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

  void add(const KeySums& other, Range keys) const {
    add_floats(other.k(keys.begin), k(keys.begin), keys.size() * k_stride());
    add_floats(other.v(keys.begin), v(keys.begin), keys.size() * v_stride());
  }

  void write(const Sequence& sequence, Index kv_head) const {
    const auto rows = [&](const MutableHeadRows& tensor) {
      return tensor.from(sequence.sample, sequence.first_key, kv_head);
    };
    if (problem_.grad_k) narrow_rows(k(0), k_stride(), rows(*problem_.grad_k), keys_, keys_);
    if (problem_.grad_v) narrow_rows(v(0), v_stride(), rows(*problem_.grad_v), keys_, keys_);
  }

 private:
  static void add_floats(const float* from, float* to, Index count) {
    for (Index i = 0; i < count; i += kLanes) store(hn::Add(load(to + i), load(from + i)), to + i);
  }

  const BackwardProblem& problem_;
  Index keys_;
  float* data_;
};

}  // namespace gatherops::attend::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
