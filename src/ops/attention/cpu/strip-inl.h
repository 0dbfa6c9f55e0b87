// The backward pass of a strip: a few hundred rows against all their keys. A first sweep keeps the
// strip's weights and their gradients, and finds each row's sum and delta from them. So it needs
// neither the rounded output nor the LSE, and still takes only five products.

#if defined(GATHEROPS_ATTENTION_CPU_STRIP_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef GATHEROPS_ATTENTION_CPU_STRIP_INL_H
#undef GATHEROPS_ATTENTION_CPU_STRIP_INL_H
#else
#define GATHEROPS_ATTENTION_CPU_STRIP_INL_H
#endif

#include <algorithm>
#include <array>
#include <cmath>
#include <span>

#include "ops/attention/cpu/key_sums-inl.h"
#include "ops/attention/sink_gradient.h"

HWY_BEFORE_NAMESPACE();
namespace gatherops::attend::HWY_NAMESPACE {

/// Turns a panel of e^(score - origin) into weights P, and their gradients dP into the scores',
/// P ((dP - delta) + dLSE). Where one key dominates, the first two cancel, and may be far larger.
template <int kVectors>
HWY_NOINLINE void score_gradients(const float* powers, const float* grad_weights, Index keys,
                                  const float* factors, const float* deltas, const float* grad_lses,
                                  float* weights, float* grad_scores) {
  std::array<Floats, kVectors> factor;
  std::array<Floats, kVectors> delta;
  std::array<Floats, kVectors> grad_lse;
  HWY_UNROLL(4)
  for (int v = 0; v < kVectors; ++v) {
    factor[v] = load(factors + v * kLanes);
    delta[v] = load(deltas + v * kLanes);
    grad_lse[v] = load(grad_lses + v * kLanes);
  }
  for (Index key = 0; key < keys * kPanelWidth; key += kPanelWidth) {
    HWY_UNROLL(4)
    for (int v = 0; v < kVectors; ++v) {
      const Index at = key + v * kLanes;
      const Floats weight = hn::Mul(load(powers + at), factor[v]);
      store(weight, weights + at);
      const Floats centred = hn::Sub(load(grad_weights + at), delta[v]);
      store(hn::Mul(weight, hn::Add(centred, grad_lse[v])), grad_scores + at);
    }
  }
}

class Strip {
 public:
  Strip(const Context& context, const BackwardProblem& problem, const HeadGroup& group,
        const SinkGradient& sinks, Packing packing)
      : problem_(problem),
        sinks_(sinks),
        packed_(packing != Packing::kNone),
        rules_(context, problem),
        dropout_(context, problem, group.strip_rows),
        depth_(round_up(std::max(problem.channels, problem.value_channels), kLanes)),
        stride_(tile_stride_for(problem)),
        most_slots_((group.most_strip_keys / kTileKeys + 2) * (group.strip_rows / kBlockRows)),
        slot_floats_((problem.softcap ? 3 : 2) * kSlotFloats),
        rows_(context, group.strip_rows),
        q_rows_(context, group.strip_rows * stride_, 0.0F),
        incoming_rows_(context, group.strip_rows * stride_, 0.0F),
        q_lanes_(context, group.strip_rows * depth_),
        incoming_lanes_(context, group.strip_rows * depth_),
        grad_q_(context, group.strip_rows * depth_),
        row_max_(context, group.strip_rows),
        row_sum_(context, group.strip_rows),
        deltas_(context, group.strip_rows),
        grad_lses_(context, group.strip_rows, 0.0F),
        staging_(context, kLanes * stride_, 0.0F),
        weights_(context, kSlotFloats),
        grad_scores_(context, kSlotFloats),
        slots_(context, most_slots_),
        kept_(context, most_slots_ * slot_floats_) {}

  /// Writes the rows' gradients of q, and adds to those of K and V. Without `sums`, it keeps what
  /// add_kept needs to do that later.
  void run(const KeyCopies& keys, Range rows, const KeySums* sums) {
    keys_ = keys;
    b_ = keys.head().sequence;
    sequence_ = &problem_.sequences[b_];
    count_ = rows.size();
    start(rows);
    used_ = keep_weights();
    finish_softmax();
    for (Index i = 0; i < std::ssize(used_); ++i) {
      float* const kept = &kept_[i * slot_floats_];
      // The two small arrays stay in the cache, and leave the kept ones unwritten.
      float* const weights = sums != nullptr ? weights_.data() : kept;
      float* const grad_scores = sums != nullptr ? grad_scores_.data() : kept + kSlotFloats;
      find_gradients(used_[i], kept, weights, grad_scores);
      if (sums != nullptr) add_to_sums(used_[i], used_[i].keys, weights, grad_scores, *sums);
    }
    if (problem_.grad_q) write_grad_q(*problem_.grad_q);
  }

  /// For `keys` within one tile. Threads may call it at once for different keys.
  void add_kept(Range keys, const KeySums& sums) const {
    const auto tile_of = [](const Slot& slot) { return slot.keys.begin / kTileKeys; };
    for (const Slot& slot : std::ranges::equal_range(used_, keys.begin / kTileKeys, {}, tile_of)) {
      const Range own = intersect(keys, slot.keys);
      const float* const kept = &kept_[(&slot - used_.data()) * slot_floats_];
      if (!own.empty()) add_to_sums(slot, own, kept, kept + kSlotFloats, sums);
    }
  }

 private:
  static constexpr Index kSlotFloats = kTileKeys * kBlockRows;

  /// A block of rows against a tile of keys. It keeps three arrays of kSlotFloats: e^(score -
  /// origin), dP, and with a softcap its slopes.
  struct Slot {
    Range keys;  ///< Those of the tile that the block sees.
    Range block;
    std::array<float, kBlockRows> row_max;  ///< Up to this tile.
  };

  [[nodiscard]] Range keys_seen(Range rows) const {
    return problem_.keys_seen(*sequence_, {rows_[rows.begin].query, rows_[rows.end - 1].query + 1});
  }

  [[nodiscard]] Rows row_of(const HeadRows& tensor, Index row) const {
    return at_query(tensor, *sequence_, rows_[row].query, rows_[row].head);
  }

  HWY_NOINLINE void start(Range rows) {
    const Index padded = round_up(count_, kPanelWidth);
    list_rows(problem_, {keys_.head().kv_head, keys_.head().kv_head + 1}, rows, rows_.data());
    // Spare lanes repeat the last row, and no sum takes them.
    std::fill(&rows_[count_], rows_.data() + padded, rows_[count_ - 1]);
    dropout_.start(b_, rows_.data(), padded);
    std::fill_n(row_max_.data(), padded, kMasked);
    std::fill_n(row_sum_.data(), padded, 0.0F);
    std::fill_n(deltas_.data(), padded, 0.0F);
    std::fill_n(grad_q_.data(), padded * depth_, 0.0F);
    for (const auto [first, end] : Parts({0, round_up(count_, kLanes)}, kLanes)) {
      for (Index row = first; row < end; ++row) {
        if (row + kLanes < count_) {
          prefetch_row(row_of(problem_.q, row + kLanes));
          prefetch_row(row_of(problem_.grad_output, row + kLanes));
        }
        load_query(problem_, *sequence_, rows_[row], &q_rows_[row * stride_]);
        widen_rows(row_of(problem_.grad_output, row), 1, 0, &incoming_rows_[row * stride_], 0);
      }
      fill_lanes(problem_.q, q_rows_, first, q_lanes_);
      fill_lanes(problem_.grad_output, incoming_rows_, first, incoming_lanes_);
    }
  }

  /// For the vector of rows from `first` on, which `widened` already holds.
  void fill_lanes(const HeadRows& tensor, const Scratch<float>& widened, Index first,
                  const Scratch<float>& lanes) const {
    for (Index i = 0; packed_ && i < kLanes; ++i)
      load_packed(row_of(tensor, first + i), &staging_[i * stride_]);
    rows_to_lanes(packed_ ? staging_.data() : &widened[first * stride_], stride_,
                  packed_ ? ceil_div(depth_, 2) : depth_, &lanes[lane_of(first, depth_)]);
  }

  /// The first sweep. Tiles are counted from key 0, so no sum depends on the strip's size.
  std::span<const Slot> keep_weights() {
    const Range seen = keys_seen({0, count_});
    Index used = 0;
    for (const Range whole : Parts({seen.begin / kTileKeys * kTileKeys, seen.end}, kTileKeys)) {
      const Range tile = intersect(seen, whole);
      for (const Range block : Parts({0, count_}, kBlockRows)) {
        const Range keys = intersect(tile, keys_seen(block));
        if (keys.empty()) continue;
        const MaskEffect mask =
            mask_effect(problem_, *sequence_, &rows_[block.begin], block.size(), keys);
        if (!mask.keeps_some) continue;
        Slot& slot = slots_[used];
        slot = {.keys = keys, .block = block, .row_max = {}};
        for (const Range panel : Parts(block, kPanelWidth)) {
          const Index lane = panel.begin - block.begin;
          weigh_panel(slot, panel, mask.changes_some,
                      &kept_[used * slot_floats_ + lane * kTileKeys]);
          std::copy_n(&row_max_[panel.begin], kPanelWidth, &slot.row_max[lane]);
        }
        ++used;
      }
    }
    return {slots_.data(), slots_.data() + used};
  }

  void weigh_panel(const Slot& slot, Range panel, bool masked, float* scores) {
    const Index vectors = ceil_div(panel.size(), kLanes);
    const Range keys = slot.keys;
    const auto dot_products = [&](const float* first_key, const Scratch<float>& lanes, Index depth,
                                  float scale, float* to) HWY_ATTR {
      multiply({.a = first_key,
                .a_row_stride = stride_,
                .a_depth_stride = 1,
                .b = &lanes[lane_of(panel.begin, depth_)],
                .c = to,
                .rows = keys.size(),
                .depth = packed_ ? ceil_div(depth, 2) : depth,
                .packed = packed_,
                .scale = scale},
               vectors);
    };
    float* const grad_weights = scores + kSlotFloats;
    dot_products(keys_.v(keys.begin), incoming_lanes_, problem_.value_channels, 1, grad_weights);
    drop(panel, keys, grad_weights);
    dot_products(keys_.k_for_scores(keys.begin), q_lanes_, problem_.channels,
                 score_scale(problem_, rows_[0].head), scores);
    if (problem_.softcap) {
      const Floats inverse = hn::Set(kFloats, static_cast<float>(1 / *problem_.softcap));
      for_each_vector_of(panel, keys, [&](Index at) HWY_ATTR {
        const Floats ratio = tanh(hn::Mul(load(scores + at), inverse));
        store(hn::NegMulAdd(ratio, ratio, hn::Set(kFloats, 1.0F)), scores + 2 * kSlotFloats + at);
      });
    }
    rules_.apply(b_, {&rows_[panel.begin], rows_.data() + panel.end}, keys, masked, scores);
    std::array<float, kPanelWidth> rescale;
    with_constant<kPanelVectors>(vectors, [&](auto count) HWY_ATTR {
      softmax_step<count(), Weights::kDotted>(scores, keys.size(), &row_max_[panel.begin],
                                              &row_sum_[panel.begin], rescale.data(), grad_weights,
                                              &deltas_[panel.begin]);
    });
  }

  template <class Body>
  static HWY_INLINE void for_each_vector_of(Range panel, Range keys, const Body& body) {
    for (Index key = 0; key < keys.size(); ++key) {
      for (Index lane = 0; lane < panel.size(); lane += kLanes) body(key * kPanelWidth + lane);
    }
  }

  void drop(Range panel, Range keys, float* values) const {
    const Dropout& dropout = problem_.dropout;
    if (dropout.active())
      dropout_.drop(panel, keys, values, static_cast<float>(dropout.keep_scale));
  }

  /// Takes in the sinks and the LSE's gradient, and leaves each row_sum as its inverse.
  void finish_softmax() {
    for (Index i = 0; i < count_; ++i) {
      const Row row = rows_[i];
      double share = 1;  // Of the keys, against the sink.
      double sink = 0;
      if (!problem_.sinks.empty() && problem_.sinks[row.head] != kMasked) {
        const double origin = std::max<double>(row_max_[i], problem_.sinks[row.head]);
        share = std::exp(row_max_[i] - origin);
        sink = std::exp(problem_.sinks[row.head] - origin);
      }
      const double sum = row_sum_[i] * share + sink;
      const double inverse = sum == 0 ? 0 : 1 / sum;
      const double delta = deltas_[i] * share * inverse;
      const double grad_lse =
          problem_.grad_lse && sum != 0 ? get(row_of(*problem_.grad_lse, i), 0, 0) : 0;
      sinks_.set_term(b_, row.query, row.head, sink * inverse * (grad_lse - delta));
      grad_lses_[i] = static_cast<float>(grad_lse);
      row_sum_[i] = static_cast<float>(share * inverse);
      deltas_[i] = static_cast<float>(delta);
    }
  }

  /// The second sweep, for one slot.
  void find_gradients(const Slot& slot, const float* kept, float* all_weights,
                      float* all_grad_scores) {
    const Range keys = slot.keys;
    for (const Range panel : Parts(slot.block, kPanelWidth)) {
      const Index vectors = ceil_div(panel.size(), kLanes);
      const Index lane = panel.begin - slot.block.begin;
      std::array<float, kPanelWidth> factors;
      for (Index i = 0; i < panel.size(); i += kLanes) {
        const Floats origin = softmax_origin(load(&row_max_[panel.begin + i]));
        const Floats rescale = exp_of_nonpositive(hn::Sub(load(&slot.row_max[lane + i]), origin));
        store(hn::Mul(rescale, load(&row_sum_[panel.begin + i])), &factors[i]);
      }
      const float* const powers = kept + lane * kTileKeys;
      float* const weights = all_weights + lane * kTileKeys;
      float* const grad_scores = all_grad_scores + lane * kTileKeys;
      with_constant<kPanelVectors>(vectors, [&](auto count) HWY_ATTR {
        score_gradients<count()>(powers, powers + kSlotFloats, keys.size(), factors.data(),
                                 &deltas_[panel.begin], &grad_lses_[panel.begin], weights,
                                 grad_scores);
      });
      drop(panel, keys, weights);
      if (problem_.softcap) {
        for_each_vector_of(panel, keys, [&](Index at) HWY_ATTR {
          store(hn::Mul(load(grad_scores + at), load(powers + 2 * kSlotFloats + at)),
                grad_scores + at);
        });
      }
      if (!problem_.grad_q) continue;
      factors.fill(1);
      multiply({.a = keys_.k(keys.begin),
                .a_row_stride = 1,
                .a_depth_stride = stride_,
                .b = grad_scores,
                .c = &grad_q_[lane_of(panel.begin, depth_)],
                .rows = problem_.channels,
                .depth = keys.size(),
                .rescale = factors.data()},
               vectors);
    }
  }

  void add_to_sums(const Slot& slot, Range keys, const float* weights, const float* grad_scores,
                   const KeySums& sums) const {
    const Index skipped = (keys.begin - slot.keys.begin) * kPanelWidth;
    const Index first = slot.block.begin * stride_;
    if (problem_.grad_k) {
      add_to_keys({grad_scores + skipped, &q_rows_[first], stride_, sums.k(keys.begin),
                   sums.k_stride(), keys.size(), slot.block.size()});
    }
    if (problem_.grad_v) {
      add_to_keys({weights + skipped, &incoming_rows_[first], stride_, sums.v(keys.begin),
                   sums.v_stride(), keys.size(), slot.block.size()});
    }
  }

  HWY_NOINLINE void write_grad_q(const MutableHeadRows& grad_q) {
    const Floats scale = hn::Set(kFloats, static_cast<float>(problem_.scale));
    const auto target = [&](Index row) {
      return at_query(grad_q, *sequence_, rows_[row].query, rows_[row].head);
    };
    float* const staging = staging_.data();
    for (const auto [first, end] : Parts({0, count_}, kLanes)) {
      for (Index row = first; row < end; ++row) prefetch_row(target(row));
      for (Index c = 0; c < problem_.channels; c += kLanes) {
        transpose_square(&grad_q_[lane_of(first, depth_) + c * kPanelWidth], kPanelWidth,
                         staging + c, stride_);
      }
      for (Index row = first; row < end; ++row) {
        float* const sums = staging + (row - first) * stride_;
        for (Index c = 0; c < problem_.channels; c += kLanes)
          store(hn::Mul(load(sums + c), scale), sums + c);
        narrow_rows(sums, 0, target(row), 1, 0);
      }
    }
  }

  const BackwardProblem& problem_;
  const SinkGradient& sinks_;
  bool packed_;  // Whether the scores and dP take bfloat16 dot products.
  PanelRules rules_;
  DropoutLanes dropout_;
  Index depth_;   // The wider head, padded to whole vectors.
  Index stride_;  // Of the rows and tiles below.
  Index most_slots_;
  Index slot_floats_;
  Index b_ = 0;
  const Sequence* sequence_ = nullptr;
  KeyCopies keys_;
  std::span<const Slot> used_;
  Index count_ = 0;
  Scratch<Row> rows_;
  Scratch<float> q_rows_;  // [rows, stride_], scaled.
  Scratch<float> incoming_rows_;
  Scratch<float> q_lanes_;  // [panels, depth_, kPanelWidth], as are the next two.
  Scratch<float> incoming_lanes_;
  Scratch<float> grad_q_;
  Scratch<float> row_max_;
  Scratch<float> row_sum_;
  Scratch<float> deltas_;
  Scratch<float> grad_lses_;
  Scratch<float> staging_;  // kLanes rows on their way to or from a transpose.
  Scratch<float> weights_;  // [a block's panels, kTileKeys, kPanelWidth]
  Scratch<float> grad_scores_;
  Scratch<Slot> slots_;
  Scratch<float> kept_;
};

}  // namespace gatherops::attend::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
