// Attention for a few rows, bound by memory. Channels lie in lanes, and K and V are read in place,
// once for all the rows that share them. A tile of keys goes through all of a task's heads while
// the next tile is prefetched in the order of its addresses.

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

HWY_BEFORE_NAMESPACE();
namespace gatherops::attend::HWY_NAMESPACE {

/// Walks K or V a tile at a time.
class KeyStream {
 public:
  KeyStream(const Context& context, const Problem& problem, const HeadRows& tensor, Index channels)
      : problem_(problem),
        tensor_(tensor),
        bytes_(channels * size_of(tensor.dtype())),
        staged_(context, (tensor.contiguous_columns() ? 1 : 1 + kDecodeKeys) * bytes_, std::byte{}),
        prefetcher_(context, kDecodeKeys * problem.kv_heads) {}

  /// Moves to `tile`, which is not empty, and returns the means to prefetch the one after it.
  SpanPrefetcher::Cursor open(const Task& task, Range tile) {
    const Sequence& sequence = problem_.sequences[task.sequence];
    count_ = tile.size();
    locate_keys(problem_, tensor_, sequence, tile, current_.data());

    prefetcher_.clear();
    if (!tensor_.contiguous_columns()) return prefetcher_.start();
    const Range next = intersect(task.keys, {.begin = tile.end, .end = tile.end + kDecodeKeys});
    KeyAddresses keys;
    locate_keys(problem_, tensor_, sequence, next, keys.data());
    const Index heads_at_once = tensor_.head_bytes() == bytes_ ? task.kv_heads.size() : 1;
    const Index bytes = heads_at_once * bytes_;
    const bool one_run =
        !next.empty() && keys[next.size() - 1] - keys[0] == (next.size() - 1) * bytes;
    const Index keys_at_once = one_run ? next.size() : 1;
    for (Index head = task.kv_heads.begin; head < task.kv_heads.end; head += heads_at_once) {
      for (Index j = 0; j < next.size(); j += keys_at_once) {
        prefetcher_.add(keys[j] + head * tensor_.head_bytes(), keys_at_once * bytes);
      }
    }
    return prefetcher_.start();
  }

  /// Holds until the next call.
  HWY_INLINE KeyRows head(Index kv_head) {
    if (count_ < kDecodeKeys || !tensor_.contiguous_columns()) return staged_head(kv_head);
    return {.addresses = current_.data(),
            .offset = kv_head * tensor_.head_bytes(),
            .fours = kDecodeKeys / 4};
  }

 private:
  HWY_NOINLINE KeyRows staged_head(Index kv_head) {
    of_head_.fill(staged_.data());
    for (Index j = 0; j < count_; ++j) {
      const Rows from = key_row(tensor_, current_[j], kv_head);
      of_head_[j] = from.data;
      if (tensor_.contiguous_columns()) continue;
      std::byte* const copy = &staged_[(1 + j) * bytes_];
      copy_columns(from, {copy, from.dtype, 0, from.columns, nullptr}, 0, {0, from.columns});
      of_head_[j] = copy;
    }
    return {.addresses = of_head_.data(), .offset = 0, .fours = ceil_div(count_, 4)};
  }

  const Problem& problem_;
  const HeadRows& tensor_;
  Index bytes_;                // Of one row.
  Scratch<std::byte> staged_;  // A row of zeros, and copies of rows whose channels are strided.
  SpanPrefetcher prefetcher_;
  Index count_ = 0;
  KeyAddresses current_{};  // At KV head 0.
  KeyAddresses of_head_{};
};

class DecodeKernel {
 public:
  DecodeKernel(const Context& context, const Problem& problem, const Results& results,
               Index most_rows)
      : problem_(problem),
        results_(results),
        rules_(problem),
        query_stride_(round_up(problem.channels, kLanes)),
        k_(context, problem, problem.k, problem.channels),
        v_(context, problem, problem.v, problem.value_channels),
        rows_(context, most_rows),
        queries_(context, most_rows * query_stride_),
        sums_(context, most_rows * results.stride()),
        row_max_(context, most_rows),
        row_sums_(context, most_rows * kLanes),
        scores_(context, most_rows * kDecodeKeys, 0.0F),
        rescale_(context, most_rows) {}

  void run(const Task& task) {
    task_ = &task;
    const Sequence& sequence = problem_.sequences[task.sequence];
    const Index rows = task.kv_heads.size() * task.rows.size();
    list_rows(problem_, task.kv_heads, task.rows, rows_.data());
    for (Index r = 0; r < rows; ++r) {
      load_query(problem_, sequence, rows_[r], &queries_[r * query_stride_]);
      to_pair_order(problem_.dtypes().cache, &queries_[r * query_stride_], problem_.channels);
    }
    std::fill_n(sums_.data(), rows * results_.stride(), 0.0F);
    std::fill_n(row_max_.data(), rows, kMasked);
    std::fill_n(row_sums_.data(), rows * kLanes, 0.0F);

    const Range seen_by_all = intersect(
        problem_.keys_seen(sequence, {.begin = 0, .end = 1}),
        problem_.keys_seen(sequence, {.begin = sequence.queries - 1, .end = sequence.queries}));
    for (const Range tile : Parts(task.keys, kDecodeKeys)) {
      const MaskEffect mask = mask_effect(problem_, sequence, rows_.data(), rows, tile);
      if (!mask.keeps_some) continue;
      const bool plain = !mask.changes_some && !rules_.change_every_score() &&
                         intersect(tile, seen_by_all).size() == kDecodeKeys;
      ahead_ = {.k = k_.open(task, tile), .v = v_.open(task, tile)};
      // Each step takes all the heads, so that none waits for the one before it.
      score();
      if (!plain) adjust(rows, tile, mask.changes_some);
      softmax_step(rows);
      add();
      while (!ahead_.k.done() || !ahead_.v.done()) ahead_.keep_pace<1>();
    }

    for (Index r = 0; r < rows; ++r) {
      from_pair_order(problem_.dtypes().cache, &sums_[r * results_.stride()],
                      problem_.value_channels);
      results_.deliver(task, rows_[r],
                       {.row_max = row_max_[r],
                        .row_sum = hn::ReduceSum(kFloats, load(&row_sums_[r * kLanes])),
                        .sums = &sums_[r * results_.stride()]});
    }
  }

 private:
  /// Calls `body(T{}, rows as a constant, first row, their K or V)` for each few rows.
  template <class Body>
  HWY_INLINE void for_each_few_rows(KeyStream& stream, const Body& body) {
    const Range kv_heads = task_->kv_heads;
    const Index rows = task_->rows.size();
    with_cache_type(problem_.dtypes().cache, [&](auto element) HWY_ATTR {
      for (Index i = 0; i < kv_heads.size(); ++i) {
        const KeyRows keys = stream.head(kv_heads.begin + i);
        for (Index r = 0; r < rows; r += kRowsAtOnce) {
          with_constant<kRowsAtOnce>(
              rows - r, [&](auto count) HWY_ATTR { body(element, count, i * rows + r, keys); });
        }
      }
    });
  }

  HWY_NOINLINE void score() {
    for_each_few_rows(k_, [&]<class T>(T, auto count, Index r, const KeyRows& keys) HWY_ATTR {
      score_keys<T, count()>(keys, &queries_[r * query_stride_], query_stride_, problem_.channels,
                             &scores_[r * kDecodeKeys], ahead_);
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
      for (Index key = 0; key < kDecodeKeys; key += kLanes) {
        float* const scores = &scores_[r * kDecodeKeys + key];
        store(rules_.apply(load(scores), hn::Iota(kFloats, key), lanes,
                           masked ? &bias[key] : nullptr),
              scores);
      }
    }
  }

  /// One step of the online softmax: turns scores into weights, and fills rescale_.
  HWY_NOINLINE void softmax_step(Index rows) {
    for (Index r = 0; r < rows; ++r) {
      float* const scores = &scores_[r * kDecodeKeys];
      float* const row_sums = &row_sums_[r * kLanes];
      const Floats before = hn::Set(kFloats, row_max_[r]);
      Floats row_max = before;
      for (Index key = 0; key < kDecodeKeys; key += kLanes)
        row_max = hn::Max(row_max, load(scores + key));
      Floats rescale = hn::Set(kFloats, 1.0F);
      // After the first few tiles the largest score seldom rises.
      if (!hn::AllTrue(kFloats, hn::Eq(row_max, before))) {
        row_max = hn::MaxOfLanes(kFloats, row_max);
        row_max_[r] = hn::GetLane(row_max);
        rescale = exp_of_nonpositive(hn::Sub(before, softmax_origin(row_max)));
      }
      const Floats origin = softmax_origin(row_max);
      Floats tile_sum = hn::Zero(kFloats);
      for (Index key = 0; key < kDecodeKeys; key += kLanes) {
        const Floats weight = exp_of_nonpositive(hn::Sub(load(scores + key), origin));
        store(weight, scores + key);
        tile_sum = hn::Add(tile_sum, weight);
      }
      store(hn::MulAdd(load(row_sums), rescale, tile_sum), row_sums);
      rescale_[r] = hn::GetLane(rescale);
    }
  }

  HWY_NOINLINE void add() {
    const Index stride = results_.stride();
    for_each_few_rows(v_,
                      [&]<class T, class Count>(T, Count, Index r, const KeyRows& values) HWY_ATTR {
                        add_values<T, Count::value>(values, problem_.value_channels,
                                                    {.weights = &scores_[r * kDecodeKeys],
                                                     .rescale = &rescale_[r],
                                                     .sums = &sums_[r * stride],
                                                     .sums_stride = stride},
                                                    ahead_);
                      });
  }

  const Problem& problem_;
  const Results& results_;
  ScoreRules rules_;
  Index query_stride_;
  KeyStream k_;
  KeyStream v_;
  Ahead ahead_;
  const Task* task_ = nullptr;
  Scratch<Row> rows_;
  Scratch<float> queries_;  // [rows, query_stride_]
  Scratch<float> sums_;     // [rows, padded Dv]
  Scratch<float> row_max_;
  Scratch<float> row_sums_;  // [rows, kLanes], summed over lanes at the end.
  Scratch<float> scores_;    // [rows, kDecodeKeys]
  Scratch<float> rescale_;
};

}  // namespace gatherops::attend::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
