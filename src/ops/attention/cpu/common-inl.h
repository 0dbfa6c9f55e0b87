// What the prefill and decode kernels share: where rows lie, and what is done to a score.

#if defined(GATHEROPS_ATTENTION_CPU_COMMON_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef GATHEROPS_ATTENTION_CPU_COMMON_INL_H
#undef GATHEROPS_ATTENTION_CPU_COMMON_INL_H
#else
#define GATHEROPS_ATTENTION_CPU_COMMON_INL_H
#endif

#include <limits>

#include "ops/attention/cpu/mask.h"
#include "ops/attention/cpu/plan.h"
#include "simd/bfloat16-inl.h"
#include "simd/math-inl.h"
#include "simd/rows-inl.h"

HWY_BEFORE_NAMESPACE();
namespace gatherops::attend::HWY_NAMESPACE {

using namespace simd::HWY_NAMESPACE;  // NOLINT(google-build-using-namespace)

constexpr float kMasked = -std::numeric_limits<float>::infinity();

/// One query of one head.
struct Row {
  Index query;
  Index head;
};

/// Lists a run of each KV head's rows, KV head by KV head.
HWY_INLINE void list_rows(const Problem& problem, Range kv_heads, Range run, Row* rows) {
  const Index group = problem.group();
  for (Index kv_head = kv_heads.begin; kv_head < kv_heads.end; ++kv_head) {
    Row row{.query = run.begin / group, .head = kv_head * group + run.begin % group};
    for (Index i = 0; i < run.size(); ++i) {
      *rows++ = row;
      if (++row.head == (kv_head + 1) * group)
        row = {.query = row.query + 1, .head = kv_head * group};
    }
  }
}

/// What a head's dot products with keys, as vectors hold them, are multiplied by.
HWY_INLINE float score_scale(const Problem& problem, Index head) {
  return static_cast<float>(problem.scale_of(head) * vector_unit(problem.k.dtype()));
}

/// Widens a row's query and multiplies it by the scale. Writes whole vectors.
HWY_INLINE void load_query(const Problem& problem, const Sequence& sequence, Row row, float* to) {
  widen_rows(at_query(problem.q, sequence, row.query, row.head), 1, 0, to, 0);
  const Floats scale = hn::Set(kFloats, score_scale(problem, row.head));
  for (Index c = 0; c < problem.channels; c += kLanes) store(hn::Mul(load(to + c), scale), to + c);
}

/// Packs a row whose values bfloat16 holds exactly. `to` has room for the widened row.
HWY_INLINE void load_packed(const Rows& row, float* to) {
  widen_rows(row, 1, 0, to, 0);
  pack_row(to, row.columns, to);
}

/// Writes the address of each key's row of K or V, at KV head 0.
HWY_INLINE void locate_keys(const Problem& problem, const HeadRows& tensor,
                            const Sequence& sequence, Range keys, const std::byte** addresses) {
  if (keys.empty()) return;
  const bool paged = problem.page_size > 0;
  const Index* page = paged ? &problem.pages[sequence.first_key + keys.begin / problem.page_size]
                            : &sequence.sample;
  Index row = paged ? keys.begin % problem.page_size : sequence.first_key + keys.begin;
  for (Index i = 0; i < keys.size(); ++i) {
    addresses[i] = tensor.from(*page, row, 0).data;
    if (++row == problem.page_size) {
      row = 0;
      ++page;
    }
  }
}

/// The row of K or V at an address from locate_keys.
HWY_INLINE Rows key_row(const HeadRows& tensor, const std::byte* address, Index kv_head) {
  Rows row = tensor.from(0, 0, 0);
  row.data = address + kv_head * tensor.head_bytes();
  return row;
}

/// What a mask does to some rows' scores for `keys`.
HWY_INLINE MaskEffect mask_effect(const Problem& problem, const Sequence& sequence, const Row* rows,
                                  Index count, Range keys) {
  if (!problem.mask) return {.keeps_some = true, .changes_some = false};
  MaskEffect effect;
  const std::byte* previous = nullptr;
  for (Index i = 0; i < count && !(effect.keeps_some && effect.changes_some); ++i) {
    const Rows mask_row = at_query(*problem.mask, sequence, rows[i].query, rows[i].head);
    if (mask_row.data != previous) effect |= effect_of(mask_row, keys);  // Masks mostly broadcast.
    previous = mask_row.data;
  }
  return effect;
}

/// A row's relation to a tile, with keys counted from the tile's first. `Number` is float, or a
/// vector of them with a row in each lane.
template <class Number>
struct RowInTile {
  Number first_seen;
  Number end_seen;
  Number position;
  Number slope;
};

HWY_INLINE RowInTile<float> place_row(const Problem& problem, Index sequence_number, Row row,
                                      Range tile) {
  const Sequence& sequence = problem.sequences[sequence_number];
  const Range seen =
      intersect(tile, problem.keys_seen(sequence, {.begin = row.query, .end = row.query + 1}));
  return {.first_seen = static_cast<float>(seen.begin - tile.begin),
          .end_seen = static_cast<float>(seen.end - tile.begin),
          .position = static_cast<float>(row.query + sequence.q_offset - tile.begin),
          .slope =
              problem.slopes.empty()
                  ? 0
                  : static_cast<float>(problem.slopes[sequence_number * problem.heads + row.head])};
}

/// Softcap, ALiBi, mask and window. Masking selects, so that a masked NaN goes no further.
class ScoreRules {
 public:
  explicit ScoreRules(const Problem& problem)
      : softcap_(static_cast<float>(problem.softcap.value_or(0))),
        inverse_softcap_(static_cast<float>(1 / problem.softcap.value_or(1))),
        alibi_(!problem.slopes.empty()) {}

  /// Whether scores that are all seen and unmasked need apply().
  [[nodiscard]] bool change_every_score() const { return softcap_ != 0 || alibi_; }

  /// `bias` is one vector of the mask, or null.
  HWY_INLINE Floats apply(Floats score, Floats key, const RowInTile<Floats>& row,
                          const float* bias) const {
    if (softcap_ != 0) {
      score = hn::Mul(tanh(hn::Mul(score, hn::Set(kFloats, inverse_softcap_))),
                      hn::Set(kFloats, softcap_));
    }
    if (alibi_) score = hn::NegMulAdd(row.slope, hn::AbsDiff(row.position, key), score);
    const Floats masked = hn::Set(kFloats, kMasked);
    auto seen = hn::And(hn::Ge(key, row.first_seen), hn::Lt(key, row.end_seen));
    if (bias != nullptr) {
      score = hn::Add(score, load(bias));
      seen = hn::AndNot(hn::Eq(load(bias), masked), seen);
    }
    return hn::IfThenElse(seen, score, masked);
  }

 private:
  float softcap_;
  float inverse_softcap_;
  bool alibi_;
};

/// What to subtract from scores whose largest is `row_max`: never -inf, which would give NaN.
HWY_INLINE Floats softmax_origin(Floats row_max) {
  return hn::IfThenZeroElse(hn::Eq(row_max, hn::Set(kFloats, kMasked)), row_max);
}

}  // namespace gatherops::attend::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
