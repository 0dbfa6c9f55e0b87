// What the prefill and backward kernels share. Both keep query rows in lanes, so a panel of scores
// is [keys, kPanelWidth].

#if defined(GATHEROPS_ATTENTION_CPU_PANELS_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef GATHEROPS_ATTENTION_CPU_PANELS_INL_H
#undef GATHEROPS_ATTENTION_CPU_PANELS_INL_H
#else
#define GATHEROPS_ATTENTION_CPU_PANELS_INL_H
#endif

#include <algorithm>
#include <array>
#include <span>

#include "core/scratch.h"
#include "ops/attention/cpu/common-inl.h"
#include "simd/gemm-inl.h"
#include "simd/shuffles-inl.h"

HWY_BEFORE_NAMESPACE();
namespace gatherops::attend::HWY_NAMESPACE {

// A multiple of kTileRows and of kLanes, whose scores stay in the L1 cache.
constexpr Index kTileKeys = 96;

/// For rows of Q, K or V. An odd number of cache lines spreads a column over all the cache's sets.
inline Index tile_stride_for(const Problem& problem) {
  return (ceil_div(std::max(problem.channels, problem.value_channels), 16) | 1) * 16;
}

/// Where the lane of `row` starts, in panels that are each [depth, kPanelWidth].
constexpr Index lane_of(Index row, Index depth) {
  return row / kPanelWidth * kPanelWidth * depth + row % kPanelWidth;
}

/// What softmax_step does beside finding the weights.
enum class Weights : std::uint8_t {
  kPlain,
  kDotted,  ///< `row_dot` sums them times `factors`, which are laid out as `scores`.
  kPacked,  ///< Those of keys 2i and 2i + 1 are packed into row i. `row_sum` takes them unrounded.
};

/// One step of the online softmax. Turns `scores`, [keys, kPanelWidth], into weights, updates each
/// row's `row_max` and `row_sum`, and writes the factor for its earlier sums to `rescale`.
template <int kVectors, Weights kWeights = Weights::kPlain>
HWY_NOINLINE void softmax_step(float* scores, Index keys, float* row_max, float* row_sum,
                               float* rescale, const float* factors = nullptr,
                               float* row_dot = nullptr) {
  std::array<Floats, kVectors> origins;
  std::array<Floats, kVectors> sums;
  std::array<Floats, kVectors> dots;
  float* const end = scores + keys * kPanelWidth;
  HWY_UNROLL(4)
  for (int v = 0; v < kVectors; ++v) origins[v] = load(row_max + v * kLanes);
  for (const float* key = scores; key != end; key += kPanelWidth) {
    HWY_UNROLL(4)
    for (int v = 0; v < kVectors; ++v) origins[v] = hn::Max(origins[v], load(key + v * kLanes));
  }
  HWY_UNROLL(4)
  for (int v = 0; v < kVectors; ++v) {
    const Floats before = load(row_max + v * kLanes);
    store(origins[v], row_max + v * kLanes);
    origins[v] = softmax_origin(origins[v]);
    store(exp_of_nonpositive(hn::Sub(before, origins[v])), rescale + v * kLanes);
    sums[v] = dots[v] = hn::Zero(kFloats);
  }
  const auto weigh = [&](const float* key, int v) HWY_ATTR {
    const Floats weight = exp_of_nonpositive(hn::Sub(load(key + v * kLanes), origins[v]));
    sums[v] = hn::Add(sums[v], weight);
    return weight;
  };
  if constexpr (kWeights == Weights::kPacked) {
    if (keys % 2 != 0) std::fill_n(end, kPanelWidth, kMasked);
    float* to = scores;
    for (const float* key = scores; key < end; key += 2 * kPanelWidth, to += kPanelWidth) {
      HWY_UNROLL(4)
      for (int v = 0; v < kVectors; ++v) {
        const Floats first = weigh(key, v);
        store(round_and_pack(first, weigh(key + kPanelWidth, v)), to + v * kLanes);
      }
    }
  } else {
    for (float* key = scores; key != end; key += kPanelWidth) {
      HWY_UNROLL(4)
      for (int v = 0; v < kVectors; ++v) {
        const Floats weight = weigh(key, v);
        store(weight, key + v * kLanes);
        if constexpr (kWeights == Weights::kDotted)
          dots[v] = hn::MulAdd(weight, load(factors + (key - scores) + v * kLanes), dots[v]);
      }
    }
  }
  HWY_UNROLL(4)
  for (int v = 0; v < kVectors; ++v) {
    store(hn::MulAdd(load(row_sum + v * kLanes), load(rescale + v * kLanes), sums[v]),
          row_sum + v * kLanes);
    if constexpr (kWeights == Weights::kDotted) {
      store(hn::MulAdd(load(row_dot + v * kLanes), load(rescale + v * kLanes), dots[v]),
            row_dot + v * kLanes);
    }
  }
}

/// Transposes kLanes rows of whole vectors into their lanes of a panel.
HWY_INLINE void rows_to_lanes(const float* rows, Index stride, Index columns, float* lanes) {
  for (Index c = 0; c < columns; c += kLanes)
    transpose_square(rows + c, stride, lanes + c * kPanelWidth, kPanelWidth);
}

/// Applies ScoreRules to a panel, if they change it.
class PanelRules {
 public:
  PanelRules(const Context& context, const Problem& problem)
      : problem_(problem),
        rules_(problem),
        staging_(context, problem.mask ? kLanes * kTileKeys : 0, 0.0F),
        bias_(context, problem.mask ? kTileKeys * kLanes : 0) {}

  /// `rows` can be read to the end of their last vector.
  void apply(Index b, std::span<const Row> rows, Range keys, bool masked, float* scores) const {
    const auto seen_by = [&](Row row) {
      return problem_.keys_seen(problem_.sequences[b], {row.query, row.query + 1});
    };
    const bool all_seen =
        seen_by(rows.front()).end >= keys.end && seen_by(rows.back()).begin <= keys.begin;
    if (!masked && all_seen && !rules_.change_every_score()) return;
    for (Index i = 0; i < std::ssize(rows); i += kLanes) {
      if (all_seen && !rules_.change_every_score()) {
        add_bias(b, rows.data() + i, keys, scores + i);
      } else {
        apply_to_vector(b, rows.data() + i, keys, masked, scores + i);
      }
    }
  }

  /// A mask's rows lie too far apart for the hardware prefetcher.
  HWY_NOINLINE void prefetch_mask(Index b, std::span<const Row> rows, Range keys) const {
    for (const Row row : rows) {
      const Rows bias = mask_row(b, row);
      if (bias.column_bytes == nullptr)
        prefetch_bytes<Cache::kL2>(bias.at(0, keys.begin), keys.size() * size_of(bias.dtype));
    }
  }

 private:
  [[nodiscard]] Rows mask_row(Index b, Row row) const {
    // NOLINTNEXTLINE(bugprone-unchecked-optional-access): only masked scores come here.
    return at_query(*problem_.mask, problem_.sequences[b], row.query, row.head);
  }

  /// ScoreRules::apply, where the mask is the only rule. Float rows are read where they lie.
  HWY_NOINLINE void add_bias(Index b, const Row* rows, Range keys, float* scores) const {
    const Index count = keys.size();
    std::array<const float*, kLanes> from;
    for (Index i = 0; i < kLanes; ++i) {
      const Rows bias = mask_row(b, rows[i]);
      const bool in_place =
          bias.dtype == DType::kFloat32 && bias.column_bytes == nullptr && count >= 4;
      if (!in_place) read_bias(bias, keys, &staging_[i * kTileKeys]);
      from[i] = in_place ? reinterpret_cast<const float*>(bias.at(0, keys.begin))
                         : &staging_[i * kTileKeys];
    }
    const Floats masked = hn::Set(kFloats, kMasked);
    const auto add_columns = [&](Index first, Range wanted) HWY_ATTR {
      const auto biases = load_columns([&](Index row) { return from[row] + first; });
      HWY_UNROLL(4)
      for (Index i = 0; i < 4; ++i) {
        if (i < wanted.begin || i >= wanted.end) continue;
        float* const score = scores + (first + i) * kPanelWidth;
        store(hn::IfThenElse(hn::Eq(biases[i], masked), masked, hn::Add(load(score), biases[i])),
              score);
      }
    };
    Index key = 0;
    for (; key + 4 <= count; key += 4) add_columns(key, {0, 4});
    // The last four keys overlap those before them, so that nothing past the row is read.
    const Index last = std::max<Index>(count - 4, 0);
    if (key < count) add_columns(last, {key - last, count - last});
  }

  HWY_NOINLINE void apply_to_vector(Index b, const Row* rows, Range keys, bool masked,
                                    float* scores) const {
    RowInTile<std::array<float, kLanes>> lanes;
    for (Index i = 0; i < kLanes; ++i) {
      const RowInTile<float> placed = place_row(problem_, b, rows[i], keys);
      lanes.first_seen[i] = placed.first_seen;
      lanes.end_seen[i] = placed.end_seen;
      lanes.position[i] = placed.position;
      lanes.slope[i] = placed.slope;
      if (masked) read_bias(mask_row(b, rows[i]), keys, &staging_[i * kTileKeys]);
    }
    for (Index key = 0; masked && key < keys.size(); key += kLanes) {
      transpose_square(&staging_[key], kTileKeys, &bias_[key * kLanes], kLanes);
    }
    const RowInTile<Floats> placed{load(lanes.first_seen.data()), load(lanes.end_seen.data()),
                                   load(lanes.position.data()), load(lanes.slope.data())};
    const ScoreRules rules = rules_;
    for (Index key = 0; key < keys.size(); ++key, scores += kPanelWidth) {
      const Floats number = hn::Set(kFloats, static_cast<float>(key));
      store(rules.apply(load(scores), number, placed, masked ? &bias_[key * kLanes] : nullptr),
            scores);
    }
  }

  const Problem& problem_;
  ScoreRules rules_;
  Scratch<float> staging_;  // [kLanes, kTileKeys]
  Scratch<float> bias_;     // [kTileKeys, kLanes]
};

/// Dropout::keeps, for rows in lanes.
class DropoutLanes {
 public:
  DropoutLanes(const Context& context, const Problem& problem, Index most_rows)
      : problem_(problem),
        lows_(context, problem.dropout.active() ? most_rows : 0),
        highs_(context, problem.dropout.active() ? most_rows : 0) {}

  void start(Index b, const Row* rows, Index count) const {
    for (Index i = 0; i < count && problem_.dropout.active(); ++i) {
      const RowSeed seed = row_seed(problem_.seed, b, rows[i].head, rows[i].query);
      lows_[i] = seed.low;
      highs_[i] = seed.high;
    }
  }

  /// Sets the dropped entries of a panel to zero, and multiplies the others by `scale`.
  HWY_NOINLINE void drop(Range rows, Range keys, float* panel, float scale = 1) const {
    const hn::RebindToUnsigned<IntTag> words;
    const auto threshold = hn::Set(words, problem_.dropout.threshold);
    const auto first_step = hn::Set(words, static_cast<std::uint32_t>(keys.begin) * kKeyStep);
    for (Index row = rows.begin; row < rows.end; row += kLanes, panel += kLanes) {
      auto counter = hn::Add(hn::Load(words, &lows_[row]), first_step);
      const auto high = hn::Load(words, &highs_[row]);
      for (Index at = 0; at < keys.size() * kPanelWidth; at += kPanelWidth) {
        auto bits =
            hn::Mul(hn::Xor(counter, hn::ShiftRight<16>(counter)), hn::Set(words, kFirstMixer));
        bits =
            hn::Mul(hn::Xor3(bits, hn::ShiftRight<15>(bits), high), hn::Set(words, kSecondMixer));
        const auto dropped = hn::RebindMask(kFloats, hn::Lt(bits, threshold));
        store(hn::IfThenZeroElse(dropped, hn::Mul(load(panel + at), hn::Set(kFloats, scale))),
              panel + at);
        counter = hn::Add(counter, hn::Set(words, kKeyStep));
      }
    }
  }

 private:
  const Problem& problem_;
  Scratch<std::uint32_t> lows_;
  Scratch<std::uint32_t> highs_;
};

}  // namespace gatherops::attend::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
