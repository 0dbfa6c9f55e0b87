// Attention for many rows, bound by arithmetic. Rows lie in lanes, and queries, scores and sums are
// kept transposed. The softmax then never crosses lanes, and K and V are only broadcast, so they
// need no transposing and any head size fills the vectors.

#if defined(GATHEROPS_ATTENTION_CPU_PREFILL_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef GATHEROPS_ATTENTION_CPU_PREFILL_INL_H
#undef GATHEROPS_ATTENTION_CPU_PREFILL_INL_H
#else
#define GATHEROPS_ATTENTION_CPU_PREFILL_INL_H
#endif

#include <algorithm>
#include <array>
#include <span>
#include <utility>

#include "ops/attention/cpu/panels-inl.h"
#include "ops/attention/cpu/results-inl.h"
#include "ops/attention/cpu/token_scales-inl.h"

HWY_BEFORE_NAMESPACE();
namespace gatherops::attend::HWY_NAMESPACE {

class PrefillKernel {
 public:
  PrefillKernel(const Context& context, const Problem& problem, const Results& results,
                Index most_rows, Packing packing)
      : problem_(problem),
        results_(results),
        packs_scores_(packing != Packing::kNone),
        packs_weights_(packing == Packing::kAll),
        depth_(packs_scores_ ? ceil_div(problem.channels, 2) : problem.channels),
        rules_(context, problem),
        query_stride_(round_up(depth_, kLanes)),
        tile_stride_(tile_stride_for(problem)),
        capacity_(round_up(most_rows, kPanelWidth)),
        rows_(context, capacity_),
        queries_(context, capacity_ * query_stride_),
        sums_(context, capacity_ * results.stride()),
        row_max_(context, capacity_),
        row_sum_(context, capacity_),
        k_tile_(context, kTileKeys * tile_stride_),
        v_tile_(context, kTileKeys * tile_stride_),
        scores_(context, kTileKeys * kPanelWidth),
        staging_(context, kLanes * tile_stride_, 0.0F),
        findings_(context, problem.mask ? capacity_ / kPanelWidth * kSpanTiles : 0),
        seeds_(context, problem, capacity_),
        k_scales_(problem, problem.k_scale),
        v_scales_(problem, problem.v_scale) {}

  void run(const Task& task) {
    task_ = &task;
    sequence_ = &problem_.sequences[task.sequence];
    const Range all_rows{.begin = 0, .end = task.rows.size()};
    start();
    // Tiles are counted from the part's start, so a row's sums do not depend on which task has it.
    const Range seen = intersect(task.keys, keys_seen(all_rows));
    const Index first = seen.begin - (seen.begin - task.keys.begin) % kTileKeys;
    for (const Range span : Parts({first, seen.end}, MaskSurvey::kMostKeys)) {
      if (problem_.mask) survey_mask(*problem_.mask, span);
      for (const Range tile : Parts(span, kTileKeys))
        attend_to_tile(intersect(seen, tile), (tile.begin - span.begin) / kTileKeys);
    }
    finish();
  }

 private:
  static constexpr Index kSpanTiles = MaskSurvey::kMostKeys / kTileKeys;
  static_assert(MaskSurvey::kMostKeys % kTileKeys == 0);

  HWY_NOINLINE void survey_mask(const HeadRows& mask, Range span) {
    MaskSurvey::Finding* findings = findings_.data();
    for (const Range panel : Parts({0, task_->rows.size()}, kPanelWidth)) {
      const Range keys = intersect(intersect(span, task_->keys), keys_seen(panel));
      MaskSurvey survey(keys);
      const std::byte* previous = nullptr;
      for (Index i = panel.begin; i < panel.end && !keys.empty(); ++i) {
        const Rows row = at_query(mask, *sequence_, rows_[i].query, rows_[i].head);
        if (std::exchange(previous, row.data) != row.data && !survey.add(row)) break;
      }
      Index number = 0;
      for (const Range tile : Parts(span, kTileKeys))
        findings[number++] = survey.within(intersect(tile, keys));
      findings += kSpanTiles;
    }
  }

  /// `number` counts the tiles of a span.
  void attend_to_tile(Range tile, Index number) {
    bool loaded = false;
    for (const Range panel : Parts({0, task_->rows.size()}, kPanelWidth)) {
      auto [keys, masked] = problem_.mask
                                ? findings_[panel.begin / kPanelWidth * kSpanTiles + number]
                                : MaskSurvey::Finding{intersect(tile, keys_seen(panel)), false};
      if (keys.empty()) continue;
      if (packs_weights_ && (keys.begin - task_->keys.begin) % 2 != 0) {
        --keys.begin;  // The mask hides the first of a pair.
        masked = true;
      }
      if (!std::exchange(loaded, true)) load_tiles(tile);
      attend(panel, keys, keys.begin - tile.begin, masked);
    }
  }

  [[nodiscard]] Range keys_seen(Range rows) const {
    Range keys = problem_.keys_seen(
        *sequence_, {.begin = rows_[rows.begin].query, .end = rows_[rows.end - 1].query + 1});
    // A key is packed with the same neighbour, whichever rows see it.
    if (packs_weights_ && !keys.empty()) keys.begin -= (keys.begin - task_->keys.begin) & 1;
    return keys;
  }

  HWY_NOINLINE void start() {
    const Index rows = task_->rows.size();
    const Index padded = round_up(rows, kPanelWidth);
    list_rows(problem_, task_->kv_heads, task_->rows, rows_.data());
    // Spare lanes repeat the last row, and are dropped at the end.
    std::fill(rows_.data() + rows, rows_.data() + padded, rows_[rows - 1]);
    seeds_.start(task_->sequence, rows_.data(), padded);
    std::fill_n(row_max_.data(), padded, kMasked);
    std::fill_n(row_sum_.data(), padded, 0.0F);
    std::fill_n(sums_.data(), padded * results_.stride(), 0.0F);
    for (Index first = 0; first < rows; first += kLanes) {
      for (Index i = 0; i < kLanes; ++i) {
        if (first + i + kLanes < rows) {
          const Row ahead = rows_[first + i + kLanes];
          prefetch_row(at_query(problem_.q, *sequence_, ahead.query, ahead.head));
        }
        const Row row = rows_[first + i];
        float* const staged = &staging_[i * tile_stride_];
        if (packs_scores_) {
          load_packed(at_query(problem_.q, *sequence_, row.query, row.head), staged);
        } else {
          load_query(problem_, *sequence_, row, staged);
        }
      }
      rows_to_lanes(staging_.data(), tile_stride_, depth_,
                    &queries_[lane_of(first, query_stride_)]);
    }
  }

  void load_tiles(Range keys) {
    k_scales_.open(*sequence_, keys, task_->kv_heads);
    v_scales_.open(*sequence_, keys, task_->kv_heads);
    load_tile(problem_.k, keys, k_tile_.data());
    for (Index i = 0; packs_scores_ && i < keys.size(); ++i)
      pack_row(&k_tile_[i * tile_stride_], problem_.channels, &k_tile_[i * tile_stride_]);
    load_tile(problem_.v, keys, v_tile_.data());
    if (v_scales_) {
      v_scales_.multiply_keys({0, keys.size()}, task_->kv_heads.begin, v_tile_.data(), tile_stride_,
                              problem_.value_channels);
    }
    if (packs_weights_)
      pack_columns(v_tile_.data(), tile_stride_, keys.size(), problem_.value_channels);
  }

  HWY_NOINLINE void load_tile(const HeadRows& tensor, Range keys, float* tile) const {
    constexpr Index kKeysAhead = 8;
    std::array<const std::byte*, kTileKeys> addresses;
    locate_keys(problem_, tensor, *sequence_, keys, addresses.data());
    const Index kv_head = task_->kv_heads.begin;
    for (Index i = -kKeysAhead; i < keys.size(); ++i) {
      if (i + kKeysAhead < keys.size())
        prefetch_row(key_row(tensor, addresses[i + kKeysAhead], kv_head));
      if (i >= 0)
        widen_rows(key_row(tensor, addresses[i], kv_head), 1, 0, tile + i * tile_stride_, 0);
    }
  }

  /// `first` is the place of `keys` in the loaded tiles.
  void attend(Range panel, Range keys, Index first, bool masked) {
    const Index vectors = ceil_div(panel.size(), kLanes);
    const std::span<const Row> rows(&rows_[panel.begin], panel.size());
    if (masked) rules_.prefetch_mask(task_->sequence, rows, keys);
    multiply({.a = &k_tile_[first * tile_stride_],
              .a_row_stride = tile_stride_,
              .a_depth_stride = 1,
              .b = &queries_[lane_of(panel.begin, query_stride_)],
              .c = scores_.data(),
              .rows = keys.size(),
              .depth = depth_,
              .packed = packs_scores_,
              .scale = score_scale(problem_, rows_[0].head)},
             vectors);
    // Not in K's tile, which packing needs to hold bfloat16 values.
    if (k_scales_) {
      k_scales_.multiply_keys({first, first + keys.size()}, task_->kv_heads.begin, scores_.data(),
                              kPanelWidth, panel.size());
    }
    rules_.apply(task_->sequence, rows, keys, masked, scores_.data());

    std::array<float, kPanelWidth> rescale;
    with_constant<kPanelVectors>(vectors, [&](auto count) HWY_ATTR {
      const auto step =
          packs_weights_ ? softmax_step<count(), Weights::kPacked> : softmax_step<count()>;
      step(scores_.data(), keys.size(), &row_max_[panel.begin], &row_sum_[panel.begin],
           rescale.data(), nullptr, nullptr);
    });
    if (problem_.dropout.active()) seeds_.drop(panel, keys, scores_.data());
    const Index keys_a_row = packs_weights_ ? 2 : 1;
    multiply({.a = &v_tile_[first / keys_a_row * tile_stride_],
              .a_row_stride = 1,
              .a_depth_stride = tile_stride_,
              .b = scores_.data(),
              .c = &sums_[lane_of(panel.begin, results_.stride())],
              .rows = problem_.value_channels,
              .depth = ceil_div(keys.size(), keys_a_row),
              .rescale = rescale.data(),
              .packed = packs_weights_},
             vectors);
  }

  HWY_NOINLINE void finish() {
    for (const auto [first, end] : Parts({0, task_->rows.size()}, kLanes)) {
      for (Index row = first; row < end; ++row) {
        prefetch_row(at_query(problem_.output, *sequence_, rows_[row].query, rows_[row].head));
      }
      const float* const lanes = &sums_[lane_of(first, results_.stride())];
      for (Index c = 0; c < results_.stride(); c += kLanes) {
        transpose_square(lanes + c * kPanelWidth, kPanelWidth, &staging_[c], tile_stride_);
      }
      for (Index row = first; row < end; ++row) {
        results_.deliver(*task_, rows_[row],
                         {.row_max = row_max_[row],
                          .row_sum = row_sum_[row],
                          .sums = &staging_[(row - first) * tile_stride_]});
      }
    }
  }

  const Problem& problem_;
  const Results& results_;
  bool packs_scores_;
  bool packs_weights_;
  Index depth_;  // Of the scores' product, in floats.
  PanelRules rules_;
  Index query_stride_;
  Index tile_stride_;
  Index capacity_;
  const Task* task_ = nullptr;
  const Sequence* sequence_ = nullptr;
  Scratch<Row> rows_;
  Scratch<float> queries_;  // [panels, query_stride_, kPanelWidth]
  Scratch<float> sums_;     // [panels, padded Dv, kPanelWidth]
  Scratch<float> row_max_;
  Scratch<float> row_sum_;
  Scratch<float> k_tile_;                  // [kTileKeys, tile_stride_]
  Scratch<float> v_tile_;                  // Likewise.
  Scratch<float> scores_;                  // [kTileKeys, kPanelWidth]
  Scratch<float> staging_;                 // kLanes rows on their way to or from a transpose.
  Scratch<MaskSurvey::Finding> findings_;  // [panels, kSpanTiles]
  DropoutLanes seeds_;
  TileScales<kTileKeys> k_scales_;
  TileScales<kTileKeys> v_scales_;
};

}  // namespace gatherops::attend::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
