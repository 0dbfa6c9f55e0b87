// Attention for a few rows, bound by memory. Channels lie in lanes, and K and V are read in place,
// once for all the rows that share them. A tile of keys goes through all of a task's heads: first
// its K, then the softmax, and then its V.

#if defined(GATHEROPS_ATTENTION_CPU_DECODE_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef GATHEROPS_ATTENTION_CPU_DECODE_INL_H
#undef GATHEROPS_ATTENTION_CPU_DECODE_INL_H
#else
#define GATHEROPS_ATTENTION_CPU_DECODE_INL_H
#endif

#include <algorithm>
#include <array>

#include "ops/attention/cpu/decode_loops-inl.h"
#include "ops/attention/cpu/results-inl.h"
#include "ops/attention/cpu/token_scales-inl.h"

HWY_BEFORE_NAMESPACE();
namespace gatherops::attend::HWY_NAMESPACE {

class DecodeKernel {
 public:
  DecodeKernel(const Context& context, const Problem& problem, const Results& results,
               Index most_rows)
      : problem_(problem),
        results_(results),
        rules_(problem),
        query_stride_(round_up(problem.channels, kLanes)),
        // Blocks of equal size pad a head's rows by less than a quarter.
        capacity_(most_rows + most_rows / 4),
        walk_(context, problem, most_rows),
        rows_(context, capacity_),
        query_(context, query_stride_),
        queries_(context, capacity_ * query_stride_),
        sums_(context, capacity_ * results.stride()),
        tile_sums_(context, capacity_ * results.stride(), 0.0F),
        row_max_(context, capacity_),
        row_sums_(context, capacity_ * kLanes),
        scores_(context, capacity_ * kDecodeKeys, 0.0F),
        rescale_(context, capacity_),
        k_scales_(problem, problem.k_scale),
        v_scales_(problem, problem.v_scale) {}

  void run(const Task& task) {
    task_ = &task;
    const Sequence& sequence = problem_.sequences[task.sequence];
    const Index blocks = ceil_div(task.rows.size(), kRowsAtOnce);
    block_rows_ = ceil_div(task.rows.size(), blocks);
    const Index head_rows = blocks * block_rows_;
    const Index rows = task.kv_heads.size() * head_rows;
    start(head_rows);
    walk_.start(task, blocks, block_rows_);

    const Range seen_by_all = intersect(
        problem_.keys_seen(sequence, {.begin = 0, .end = 1}),
        problem_.keys_seen(sequence, {.begin = sequence.queries - 1, .end = sequence.queries}));
    for (const Range tile : Parts(task.keys, kDecodeKeys)) {
      const MaskEffect mask = mask_effect(problem_, sequence, rows_.data(), rows, tile);
      if (!mask.keeps_some) continue;
      const Index keys = round_up(tile.size(), kLanes);
      const bool plain = !mask.changes_some && !rules_.change_every_score() &&
                         intersect(tile, seen_by_all).size() == keys;
      walk_.open(tile);
      if (k_scales_) k_scales_.open(sequence, tile, task.kv_heads);
      if (v_scales_) v_scales_.open(sequence, tile, task.kv_heads);
      with_loops([&]<class T>(T, auto count) HWY_ATTR {
        score_keys<T, count()>(walk_.keys(), queries(), problem_.channels, scores_.data());
      });
      if (k_scales_) k_scales_.multiply_rows(task.kv_heads, head_rows, scores_.data());
      if (!plain) adjust(rows, tile, mask.changes_some);
      softmax_step(rows, keys);
      if (v_scales_) v_scales_.multiply_rows(task.kv_heads, head_rows, scores_.data());
      with_loops([&]<class T>(T, auto count) HWY_ATTR {
        add_values<T, count()>(walk_.values(), tile_sums(), problem_.value_channels,
                               scores_.data());
      });
      add_tile_sums(rows);
    }

    for (Index r = 0; r < rows; ++r) {
      if (r % head_rows >= task.rows.size()) continue;
      from_pair_order(problem_.dtypes().cache, &sums_[r * results_.stride()],
                      problem_.value_channels);
      results_.deliver(task, rows_[r],
                       {.row_max = row_max_[r],
                        .row_sum = hn::ReduceSum(kFloats, load(&row_sums_[r * kLanes])),
                        .sums = &sums_[r * results_.stride()]});
    }
  }

 private:
  [[nodiscard]] RowBlocks queries() const { return {queries_.data(), query_stride_}; }
  [[nodiscard]] RowBlocks tile_sums() const { return {tile_sums_.data(), results_.stride()}; }

  void start(Index head_rows) {
    Index rows = 0;
    for (Index head = task_->kv_heads.begin; head < task_->kv_heads.end;
         ++head, rows += head_rows) {
      Row* const first = &rows_[rows];
      list_rows(problem_, {head, head + 1}, task_->rows, first);
      // Spare rows repeat the last one, and are dropped at the end.
      std::fill(first + task_->rows.size(), first + head_rows, first[task_->rows.size() - 1]);
    }
    for (Index r = 0; r < rows; ++r) {
      load_query(problem_, problem_.sequences[task_->sequence], rows_[r], query_.data());
      to_pair_order(problem_.dtypes().cache, query_.data(), problem_.channels);
      const Index row = r % block_rows_;
      for (Index c = 0; c < query_stride_; c += kLanes)
        store(load(&query_[c]), queries().vector(r - row, block_rows_, row, c));
    }
    std::fill_n(sums_.data(), rows * results_.stride(), 0.0F);
    std::fill_n(row_max_.data(), rows, kMasked);
    std::fill_n(row_sums_.data(), rows * kLanes, 0.0F);
  }

  /// Calls `body(T{}, block_rows_ as a constant)` with the cache's element type.
  template <class Body>
  HWY_INLINE void with_loops(const Body& body) const {
    with_cache_type(problem_.dtypes().cache, [&](auto element) HWY_ATTR {
      with_constant<kRowsAtOnce>(block_rows_, [&](auto count) HWY_ATTR { body(element, count); });
    });
  }

  HWY_NOINLINE void adjust(Index rows, Range tile, bool masked) {
    const Sequence& sequence = problem_.sequences[task_->sequence];
    std::array<float, kDecodeKeys> bias{};
    for (Index r = 0; r < rows; ++r) {
      const Row row = rows_[r];
      if (masked && problem_.mask)
        read_bias(at_query(*problem_.mask, sequence, row.query, row.head), tile, bias.data());
      const RowInTile<float> placed = place_row(problem_, task_->sequence, row, tile);
      const RowInTile<Floats> lanes{
          hn::Set(kFloats, placed.first_seen), hn::Set(kFloats, placed.end_seen),
          hn::Set(kFloats, placed.position), hn::Set(kFloats, placed.slope)};
      for (Index key = 0; key < tile.size(); key += kLanes) {
        float* const scores = &scores_[r * kDecodeKeys + key];
        store(rules_.apply(load(scores), hn::Iota(kFloats, key), lanes,
                           masked ? &bias[key] : nullptr),
              scores);
      }
    }
  }

  /// One step of the online softmax: turns scores into weights, and fills rescale_.
  HWY_NOINLINE void softmax_step(Index rows, Index keys) {
    for (Index r = 0; r < rows; ++r) {
      float* const scores = &scores_[r * kDecodeKeys];
      float* const row_sums = &row_sums_[r * kLanes];
      const Floats before = hn::Set(kFloats, row_max_[r]);
      Floats row_max = before;
      for (Index key = 0; key < keys; key += kLanes) row_max = hn::Max(row_max, load(scores + key));
      Floats rescale = hn::Set(kFloats, 1.0F);
      // After the first few tiles the largest score seldom rises.
      if (!hn::AllTrue(kFloats, hn::Eq(row_max, before))) {
        row_max = hn::MaxOfLanes(kFloats, row_max);
        row_max_[r] = hn::GetLane(row_max);
        rescale = exp_of_nonpositive(hn::Sub(before, softmax_origin(row_max)));
      }
      const Floats origin = softmax_origin(row_max);
      Floats tile_sum = hn::Zero(kFloats);
      for (Index key = 0; key < keys; key += kLanes) {
        const Floats weight = exp_of_nonpositive(hn::Sub(load(scores + key), origin));
        store(weight, scores + key);
        tile_sum = hn::Add(tile_sum, weight);
      }
      store(hn::MulAdd(load(row_sums), rescale, tile_sum), row_sums);
      rescale_[r] = hn::GetLane(rescale);
    }
  }

  /// Summing each tile apart keeps the rounding error of a long sequence small.
  HWY_NOINLINE void add_tile_sums(Index rows) {
    const RowBlocks blocks = tile_sums();
    const Index block_rows = block_rows_;
    float* sums = sums_.data();
    for (Index first = 0; first < rows; first += block_rows) {
      for (Index row = 0; row < block_rows; ++row, sums += blocks.stride) {
        const Floats rescale = hn::Set(kFloats, rescale_[first + row]);
        for (Index c = 0; c < blocks.stride; c += kLanes) {
          float* const fresh = blocks.vector(first, block_rows, row, c);
          store(hn::MulAdd(rescale, load(sums + c), load(fresh)), sums + c);
          store(hn::Zero(kFloats), fresh);
        }
      }
    }
  }

  const Problem& problem_;
  const Results& results_;
  ScoreRules rules_;
  Index query_stride_;
  Index capacity_;
  KeyWalk walk_;
  const Task* task_ = nullptr;
  Index block_rows_ = 0;
  Scratch<Row> rows_;
  Scratch<float> query_;  // On its way into a block.
  Scratch<float> queries_;
  Scratch<float> sums_;       // [rows, padded Dv]
  Scratch<float> tile_sums_;  // Zeros between tiles.
  Scratch<float> row_max_;
  Scratch<float> row_sums_;  // [rows, kLanes], summed over lanes at the end.
  Scratch<float> scores_;    // [rows, kDecodeKeys]
  Scratch<float> rescale_;
  TileScales<kDecodeKeys> k_scales_;
  TileScales<kDecodeKeys> v_scales_;
};

}  // namespace gatherops::attend::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
