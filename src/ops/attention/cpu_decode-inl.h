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

#include "ops/attention/cpu_prefetch.h"
#include "ops/attention/cpu_results-inl.h"
#include "simd/blocks-inl.h"
#include "simd/shuffles-inl.h"

HWY_BEFORE_NAMESPACE();
namespace gatherops::attend::HWY_NAMESPACE {

constexpr Index kDecodeKeys = 16;
using KeyAddresses = std::array<const std::byte*, kDecodeKeys>;

/// One head's rows of K or V in a tile.
struct KeyRows {
  KeyAddresses addresses;
  Index count;

  /// Whole tiles are read in Gray-code order. A steady stride would send the hardware prefetcher
  /// past the end of each page, which costs a tenth of the bandwidth.
  [[nodiscard]] Index shuffled(Index turn) const {
    return count == kDecodeKeys ? turn ^ (turn >> 1) : turn;
  }
};

/// The next tile's K and V. Two streams draw more from memory than one.
struct Ahead {
  SpanPrefetcher::Cursor k;
  SpanPrefetcher::Cursor v;

  /// Asks for as many bytes as a kernel has just read.
  template <std::size_t kBytes>
  HWY_INLINE void keep_pace() {
    HWY_UNROLL(2)
    for (std::size_t asked = 0; asked < kBytes; asked += 2 * kCacheLine) {
      k.step();
      v.step();
    }
  }
};

/// Writes `scores`, [kRows, kDecodeKeys], for `keys` rounded up to four.
template <class T, int kRows>
HWY_NOINLINE void score_keys(const KeyRows& keys, const float* queries, Index query_stride,
                             Index channels, float* scores, Ahead& lookahead) {
  Ahead ahead = lookahead;
  for (Index turn = 0; 4 * turn < keys.count; ++turn) {
    const Index first = 4 * keys.shuffled(turn);
    std::array<const T*, 4> key;
    std::array<std::array<Floats, 4>, kRows> dots;
    HWY_UNROLL(4)
    for (int j = 0; j < 4; ++j) {
      key[j] = reinterpret_cast<const T*>(keys.addresses[first + j]);
      HWY_UNROLL(4)
      for (int r = 0; r < kRows; ++r) dots[r][j] = hn::Zero(kFloats);
    }
    for_each_vector(channels, [&](const auto& block) HWY_ATTR {
      ahead.keep_pace<4 * kLanes * sizeof(T)>();
      std::array<Floats, kRows> query;
      HWY_UNROLL(4)
      for (int r = 0; r < kRows; ++r) query[r] = load(queries + r * query_stride + block.first);
      HWY_UNROLL(4)
      for (int j = 0; j < 4; ++j) {
        const Floats channel = block.load(key[j] + block.first, 0);
        HWY_UNROLL(4)
        for (int r = 0; r < kRows; ++r) dots[r][j] = hn::MulAdd(query[r], channel, dots[r][j]);
      }
    });
    HWY_UNROLL(4)
    for (int r = 0; r < kRows; ++r) {
      hn::Store(sum_each(dots[r][0], dots[r][1], dots[r][2], dots[r][3]), kFour,
                scores + r * kDecodeKeys + first);
    }
  }
  lookahead = ahead;
}

/// Adds one block of channels of the weighted values to `sums`, which are first multiplied by
/// `keep`.
template <class T, int kRows, class Block>
HWY_NOINLINE void add_values(const KeyRows& values, const Block block, const float* weights,
                             const float* keep, float* sums, Index sums_stride, Ahead& lookahead) {
  std::array<std::array<Floats, Block::kVectors>, kRows> fresh;
  HWY_UNROLL(4)
  for (auto& row : fresh) {
    HWY_UNROLL(4)
    for (Floats& sum : row) sum = hn::Zero(kFloats);
  }
  Ahead ahead = lookahead;
  for (Index turn = 0; turn < values.count; ++turn) {
    const Index j = values.shuffled(turn);
    ahead.keep_pace<Block::kVectors * kLanes * sizeof(T)>();
    const T* const row = reinterpret_cast<const T*>(values.addresses[j]) + block.first;
    std::array<Floats, kRows> weight;
    HWY_UNROLL(4)
    for (int r = 0; r < kRows; ++r) weight[r] = hn::Set(kFloats, weights[r * kDecodeKeys + j]);
    HWY_UNROLL(4)
    for (int v = 0; v < Block::kVectors; ++v) {
      const Floats value = block.load(row, v);
      HWY_UNROLL(4)
      for (int r = 0; r < kRows; ++r) fresh[r][v] = hn::MulAdd(weight[r], value, fresh[r][v]);
    }
  }
  lookahead = ahead;
  HWY_UNROLL(4)
  for (int r = 0; r < kRows; ++r) {
    HWY_UNROLL(4)
    for (int v = 0; v < Block::kVectors; ++v) {
      float* const sum = sums + r * sums_stride + block.first + v * kLanes;
      store(hn::MulAdd(hn::Set(kFloats, keep[r]), load(sum), fresh[r][v]), sum);
    }
  }
}

/// Walks K or V a tile at a time.
class KeyStream {
 public:
  KeyStream(const Context& context, const Problem& problem, const HeadRows& tensor, Index channels)
      : problem_(problem),
        tensor_(tensor),
        channels_(channels),
        staged_(context,
                tensor.contiguous_columns() ? 0 : kDecodeKeys * round_up(channels, kLanes)),
        prefetcher_(context, kDecodeKeys * problem.kv_heads) {}

  /// What the rows from head() hold: strided channels are copied to floats.
  [[nodiscard]] DType dtype() const {
    return tensor_.contiguous_columns() ? tensor_.dtype() : DType::kFloat32;
  }

  /// Moves to `tile`, which is not empty, and returns the means to prefetch the one after it.
  SpanPrefetcher::Cursor open(const Task& task, Range tile) {
    const Sequence& sequence = problem_.sequences[task.sequence];
    count_ = tile.size();
    locate_keys(problem_, tensor_, sequence, tile, current_.data());
    std::fill(current_.begin() + count_, current_.end(), current_[0]);

    prefetcher_.clear();
    if (!tensor_.contiguous_columns()) return prefetcher_.start();
    const Range next = intersect(task.keys, {.begin = tile.end, .end = tile.end + kDecodeKeys});
    KeyAddresses keys;
    locate_keys(problem_, tensor_, sequence, next, keys.data());
    const Index bytes = channels_ * size_of(tensor_.dtype());
    const Index heads_at_once = tensor_.head_bytes() == bytes ? task.kv_heads.size() : 1;
    for (Index head = task.kv_heads.begin; head < task.kv_heads.end; head += heads_at_once) {
      for (Index j = 0; j < next.size(); ++j) {
        prefetcher_.add(keys[j] + head * tensor_.head_bytes(), heads_at_once * bytes);
      }
    }
    return prefetcher_.start();
  }

  void head(Index kv_head, KeyRows& rows) const {
    const Index offset = kv_head * tensor_.head_bytes();
    rows.count = count_;
    for (Index j = 0; j < kDecodeKeys; ++j) rows.addresses[j] = current_[j] + offset;
    for (Index j = 0; j < kDecodeKeys && !tensor_.contiguous_columns(); ++j) {
      float* const copy = &staged_[j * round_up(channels_, kLanes)];
      widen_rows(key_row(tensor_, current_[j], kv_head), 1, 0, copy, 0);
      rows.addresses[j] = reinterpret_cast<const std::byte*>(copy);
    }
  }

 private:
  const Problem& problem_;
  const HeadRows& tensor_;
  Index channels_;
  Scratch<float> staged_;
  SpanPrefetcher prefetcher_;
  Index count_ = 0;
  KeyAddresses current_{};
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
        most_(context, most_rows),
        totals_(context, most_rows * kLanes),
        scores_(context, kMostDecodeRows * kDecodeKeys, 0.0F) {}

  void run(const Task& task) {
    task_ = &task;
    const Sequence& sequence = problem_.sequences[task.sequence];
    const Index rows = task.kv_heads.size() * task.rows.size();
    list_rows(problem_, task, rows_.data());
    for (Index r = 0; r < rows; ++r)
      load_query(problem_, sequence, rows_[r], &queries_[r * query_stride_]);
    std::fill_n(sums_.data(), rows * results_.stride(), 0.0F);
    std::fill_n(most_.data(), rows, kHidden);
    std::fill_n(totals_.data(), rows * kLanes, 0.0F);

    const Range seen_by_all = intersect(
        problem_.keys_seen(sequence, {.begin = 0, .end = 1}),
        problem_.keys_seen(sequence, {.begin = sequence.queries - 1, .end = sequence.queries}));
    for (Index first = task.keys.begin; first < task.keys.end; first += kDecodeKeys) {
      const Range tile = intersect(task.keys, {.begin = first, .end = first + kDecodeKeys});
      const MaskEffect mask = mask_effect(problem_, sequence, rows_.data(), rows, tile);
      if (!mask.keeps_some) continue;
      const bool plain = !mask.changes_some && !rules_.change_every_score() &&
                         intersect(tile, seen_by_all).size() == kDecodeKeys;
      ahead_ = {.k = k_.open(task, tile), .v = v_.open(task, tile)};
      for (Index kv_head = task.kv_heads.begin; kv_head < task.kv_heads.end; ++kv_head) {
        const Index first_row = (kv_head - task.kv_heads.begin) * task.rows.size();
        score(kv_head, first_row);
        if (!plain) adjust(first_row, tile, mask.changes_some);
        weigh(first_row);
        add(kv_head, first_row);
      }
      while (!ahead_.k.done() || !ahead_.v.done()) ahead_.keep_pace<1>();
    }

    for (Index r = 0; r < rows; ++r) {
      results_.deliver(task, rows_[r],
                       {.most = most_[r],
                        .total = hn::ReduceSum(kFloats, load(&totals_[r * kLanes])),
                        .sums = &sums_[r * results_.stride()]});
    }
  }

 private:
  // As many rows as leave registers for their four sums each.
  static constexpr int kRowsAtOnce = HWY_REGISTERS == 32 ? 4 : 2;

  /// Calls `body(T{}, rows as a constant, first row)` for each few rows of one KV head.
  template <class Body>
  HWY_INLINE void for_each_few_rows(const KeyStream& stream, Index kv_head, const Body& body) {
    stream.head(kv_head, key_rows_);
    with_element_type(stream.dtype(), [&](auto element) HWY_ATTR {
      for (Index r = 0; r < task_->rows.size(); r += kRowsAtOnce) {
        with_constant<kRowsAtOnce>(task_->rows.size() - r,
                                   [&](auto count) HWY_ATTR { body(element, count, r); });
      }
    });
  }

  HWY_NOINLINE void score(Index kv_head, Index first_row) {
    for_each_few_rows(k_, kv_head, [&]<class T>(T, auto count, Index r) HWY_ATTR {
      score_keys<T, count()>(key_rows_, &queries_[(first_row + r) * query_stride_], query_stride_,
                             problem_.channels, &scores_[r * kDecodeKeys], ahead_);
    });
  }

  HWY_NOINLINE void adjust(Index first_row, Range tile, bool masked) {
    const Sequence& sequence = problem_.sequences[task_->sequence];
    std::array<float, kDecodeKeys> bias{};
    for (Index r = 0; r < task_->rows.size(); ++r) {
      const Row row = rows_[first_row + r];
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

  /// One step of the online softmax: turns scores into weights, and fills keep_.
  HWY_NOINLINE void weigh(Index first_row) {
    for (Index r = 0; r < task_->rows.size(); ++r) {
      float* const scores = &scores_[r * kDecodeKeys];
      float* const totals = &totals_[(first_row + r) * kLanes];
      const Floats before = hn::Set(kFloats, most_[first_row + r]);
      Floats most = before;
      for (Index key = 0; key < kDecodeKeys; key += kLanes)
        most = hn::Max(most, load(scores + key));
      Floats keep = hn::Set(kFloats, 1.0F);
      // After the first few tiles the largest score seldom rises.
      if (!hn::AllTrue(kFloats, hn::Eq(most, before))) {
        most = hn::MaxOfLanes(kFloats, most);
        most_[first_row + r] = hn::GetLane(most);
        keep = exp_of_nonpositive(hn::Sub(before, softmax_origin(most)));
      }
      const Floats origin = softmax_origin(most);
      Floats total = hn::Zero(kFloats);
      for (Index key = 0; key < kDecodeKeys; key += kLanes) {
        const Floats weight = exp_of_nonpositive(hn::Sub(load(scores + key), origin));
        store(weight, scores + key);
        total = hn::Add(total, weight);
      }
      store(hn::MulAdd(load(totals), keep, total), totals);
      keep_[r] = hn::GetLane(keep);
    }
  }

  HWY_NOINLINE void add(Index kv_head, Index first_row) {
    const Index stride = results_.stride();
    for_each_few_rows(v_, kv_head, [&]<class T, class Count>(T, Count, Index r) HWY_ATTR {
      for_each_column_block(problem_.value_channels, [&](const auto& block) HWY_ATTR {
        add_values<T, Count::value>(key_rows_, block, &scores_[r * kDecodeKeys], &keep_[r],
                                    &sums_[(first_row + r) * stride], stride, ahead_);
      });
    });
  }

  const Problem& problem_;
  const Results& results_;
  ScoreRules rules_;
  Index query_stride_;
  KeyStream k_;
  KeyStream v_;
  KeyRows key_rows_{};
  Ahead ahead_;
  const Task* task_ = nullptr;
  Scratch<Row> rows_;
  Scratch<float> queries_;  // [rows, query_stride_]
  Scratch<float> sums_;     // [rows, padded Dv]
  Scratch<float> most_;
  Scratch<float> totals_;  // [rows, kLanes], summed over lanes at the end.
  Scratch<float> scores_;  // [one KV head's rows, kDecodeKeys]
  std::array<float, kMostDecodeRows> keep_{};
};

}  // namespace gatherops::attend::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
