#pragma once

// How the CUDA kernels divide attention. A row is one head of one query, and the heads that share
// a KV head are neighbouring rows, so that they share its loads. A block takes a tile of one
// sequence's rows. A sequence with few rows, as in decode, also has its keys split across blocks,
// at points that depend on that sequence alone. Lengths are read on the device.

#include "cuda/chooser.h"
#include "cuda/views.h"
#include "ops/attention/cuda/cached.h"
#include "ops/attention/cuda/tiling.h"

namespace gatherops::attend {

using namespace cuda;  // NOLINT(google-build-using-namespace)

struct KernelArguments {
  View<4> q;
  View<4> k;
  View<4> v;
  View<4> output;
  View<4> mask;
  View<3> lse;
  View<2> slopes;
  View<2> block_table;
  View<1> sinks;
  View<1> cu_seqlens_q;
  View<1> cu_seqlens_k;
  View<1> kv_lens;
  View<1> q_offsets;
  View<1> seed_tensor;
  Index seed;
  Dropout dropout;
  bool dense;
  bool has_q_offset;
  bool plain_scores;
  Index q_offset;
  Index left;
  Index right;
  double scale;
  double softcap;  ///< 0 for none.
  DeviceScale k_scale;
  DeviceScale v_scale;
  Index blocks;
  int page_size;  ///< 0 when not paged.
  int most_keys;
  int mask_keys;  ///< A sequence with more keys would read past the mask.
  int batch;
  int tokens;
  int kv_heads;
  int group;
  int channels;
  int value_channels;

  /// How many KV heads, over all samples, have their K and V in the L2 cache at once.
  int streams_at_once;

  int split_queries;  ///< A sequence with at most this many is split.
  int splits;         ///< No sequence has more.
  bool parts_by_key;  ///< Packed keys bound the number of all parts together.
  /// [parts, split_queries, heads, 2 + value_channels]: row_max, row_sum and unscaled outputs.
  void* parts;
  Alarm alarm;
};

/// One block's share, or nothing if `rows` is 0.
struct Work {
  Index q_offset;
  int sequence;
  int sample;
  int first_query;
  int first_key;  ///< In packed K and V.
  int keys;
  int kv_head;
  int first_row;
  int rows;        ///< Of the whole sequence.
  int first_seen;  ///< Query i sees keys from i + first_seen, up to but not including i + end_seen.
  int end_seen;
  int key_begin;  ///< What this block reads.
  int key_end;
  int split;
  int splits;
  Rule broken;  ///< By a table of the sequence, whose results are then NaN.
};

GATHEROPS_DEVICE int clamped(Index value, Index low, Index high) {
  return static_cast<int>(value < low ? low : value > high ? high : value);
}

/// Narrows the keys to those that the rows from `first_row` up to `end_row` see.
GATHEROPS_DEVICE void limit_keys(const KernelArguments& a, Work& work, int first_row, int end_row) {
  work.key_begin = std::max(work.key_begin, first_row / a.group + work.first_seen);
  work.key_end = std::min(work.key_end, (end_row - 1) / a.group + work.end_seen);
  if (work.key_end <= work.key_begin) work.key_begin = work.key_end = 0;
}

GATHEROPS_DEVICE Work whole_sequence(const KernelArguments& a, int b) {
  Work work{};
  work.sequence = b;
  work.sample = a.dense ? b : 0;
  work.splits = 1;
  Range queries = a.dense ? Range{0, a.tokens} : Range{b, b + 1};
  if (a.cu_seqlens_q.present()) queries = {a.cu_seqlens_q.index(b), a.cu_seqlens_q.index(b + 1)};
  if (queries.begin < 0 || queries.end <= queries.begin || queries.end > a.tokens) return work;
  Range keys{0, a.kv_lens.present() ? a.kv_lens.index(b) : a.most_keys};
  if (a.cu_seqlens_k.present()) keys = {a.cu_seqlens_k.index(b), a.cu_seqlens_k.index(b + 1)};
  if (keys.begin < 0 || keys.end < keys.begin || keys.end > a.most_keys) {
    work.broken = a.kv_lens.present() ? Rule::kKvLens : Rule::kKeyOffsets;
  } else if (keys.end - keys.begin > a.mask_keys) {
    work.broken = Rule::kKeysInMask;
  }
  if (work.broken != Rule::kNone) keys = {0, 0};

  work.first_query = static_cast<int>(queries.begin);
  work.rows = static_cast<int>(queries.end - queries.begin) * a.group;
  work.first_key = static_cast<int>(keys.begin);
  work.key_end = work.keys = static_cast<int>(keys.end - keys.begin);
  work.q_offset = a.q_offsets.present() ? a.q_offsets.index(b)
                  : a.has_q_offset      ? a.q_offset
                                        : work.keys - (queries.end - queries.begin);
  if (work.q_offset < -kFarthest || work.q_offset > kFarthest) {
    work.broken = Rule::kQOffset;
    work.q_offset = 0;
  }
  work.first_seen = clamped(work.q_offset - a.left, -(1 << 30), 1 << 30);
  work.end_seen = clamped(work.q_offset + a.right + 1, -(1 << 30), 1 << 30);
  limit_keys(a, work, 0, work.rows);
  return work;
}

GATHEROPS_DEVICE bool is_split(const KernelArguments& a, const Work& work) {
  return work.rows <= a.split_queries * a.group;
}

GATHEROPS_DEVICE void take_split(Work& work, int split) {
  const int start = work.key_begin / kSplitAlignment * kSplitAlignment;
  const int steps =
      (work.key_end - start + kMaxSplits * kSplitAlignment - 1) / (kMaxSplits * kSplitAlignment);
  const int length =
      steps * kSplitAlignment < kShortestSplit ? kShortestSplit : steps * kSplitAlignment;
  work.split = split;
  work.splits = std::max((work.key_end - start + length - 1) / length, 1);
  work.key_begin = std::max(work.key_begin, start + split * length);
  work.key_end = std::min(work.key_end, start + (split + 1) * length);
}

/// Tiles for each sequence, or for all of them when they are packed, and for each KV head.
constexpr Index tile_slots(const KernelArguments& a, int tile_rows, bool split) {
  if (split) return ceil_div(Index{a.split_queries} * a.group, tile_rows);
  const Index rows = Index{a.tokens} * a.group;
  return a.dense ? ceil_div(rows, tile_rows) : rows / tile_rows + a.batch;
}

inline Index block_count(const KernelArguments& a, int tile_rows, bool split) {
  return tile_slots(a, tile_rows, split) * a.kv_heads * (split ? a.splits : 1) *
         (split || a.dense ? a.batch : 1);
}

struct TileOfSequence {
  int sequence;
  int tile;  ///< Negative, or past the sequence's end, for a spare slot.
};

/// For packed sequences with `rows_per_token` rows for each of their tokens. A spare slot for each
/// sequence gives its first slot without a sum over the others.
template <int kTileRows>
GATHEROPS_DEVICE TileOfSequence find_slot(const View<1>& offsets, int batch, int tokens,
                                          int rows_per_token, int slot) {
  const auto first_slot = [&](int i) {
    return clamped(offsets.index(i), 0, tokens) * rows_per_token / kTileRows + i;
  };
  int b = 0;
  for (int end = batch; end - b > 1;) {
    const int middle = (b + end) / 2;
    if (first_slot(middle) <= slot) {
      b = middle;
    } else {
      end = middle;
    }
  }
  return {b, slot - first_slot(b)};
}

struct SlotOfStream {
  int sample;
  int kv_head;
  int slot;
};

/// A stream is one KV head of one sample, and has `slots` blocks. Blocks that run together share a
/// few streams, and so find their K and V in the L2 cache.
GATHEROPS_DEVICE SlotOfStream deal_block(const KernelArguments& a, int block, int slots) {
  const int first_stream = block / slots / a.streams_at_once * a.streams_at_once;
  const int streams =
      std::min(a.streams_at_once, (a.dense ? a.batch : 1) * a.kv_heads - first_stream);
  const int place = block - first_stream * slots;
  const int stream = first_stream + place % streams;
  return {stream / a.kv_heads, stream % a.kv_heads, place / streams};
}

template <int kTileRows>
GATHEROPS_DEVICE Work find_work(const KernelArguments& a, int block, bool split) {
  const auto slots = static_cast<int>(tile_slots(a, kTileRows, split));
  int kv_head = block % a.kv_heads;
  int b = 0;
  int tile = 0;
  if (split) {
    tile = block / a.kv_heads % slots;
    b = block / a.kv_heads / slots % a.batch;
  } else {
    const SlotOfStream dealt = deal_block(a, block, slots);
    // Under a causal mask the last tiles are the longest, so they start first.
    TileOfSequence found{dealt.sample, slots - 1 - dealt.slot};
    if (!a.dense)
      found = find_slot<kTileRows>(a.cu_seqlens_q, a.batch, a.tokens, a.group, found.tile);
    kv_head = dealt.kv_head;
    b = found.sequence;
    tile = found.tile;
  }
  Work work = whole_sequence(a, b);
  work.kv_head = kv_head;
  work.first_row = tile * kTileRows;
  if (split) take_split(work, block / a.kv_heads / slots / a.batch);
  if (is_split(a, work) != split || tile < 0 || work.first_row >= work.rows ||
      work.split >= work.splits) {
    work.rows = 0;
  } else {
    limit_keys(a, work, work.first_row, std::min(work.first_row + kTileRows, work.rows));
  }
  return work;
}

/// `value`; or if a rule was broken, NaN and the alarm.
template <class Real>
GATHEROPS_DEVICE Real unless_broken(const KernelArguments& a, Rule broken, Real value) {
  if (broken == Rule::kNone) return value;
  a.alarm.raise(broken);
  return kNaN<Real>;
}

/// Where a key lies in K and in V, in elements.
struct KeyPlace {
  static constexpr Index kNowhere = std::numeric_limits<Index>::min();
  Index k = kNowhere;
  Index v = kNowhere;
};

/// The first half of finding a key: a load that may take a while.
GATHEROPS_DEVICE Index sample_of_key(const KernelArguments& a, const Work& work, int key) {
  if (a.page_size == 0 || key < work.key_begin || key >= work.key_end) return work.sample;
  return a.block_table.index(work.sequence, key / a.page_size);
}

/// Nowhere for a key that the block must not read. Sets `broken` for a page outside the cache.
GATHEROPS_DEVICE KeyPlace place_of_key(const KernelArguments& a, const Work& work, int key,
                                       Index sample, Rule& broken) {
  if (key < work.key_begin || key >= work.key_end) return {};
  if (sample < 0 || sample >= a.blocks) {
    broken = Rule::kPage;
    return {};
  }
  const int token = a.page_size > 0 ? key % a.page_size : work.first_key + key;
  return {a.k.offset(sample, token, work.kv_head), a.v.offset(sample, token, work.kv_head)};
}

/// A row past the sequence's last repeats it, so that every row has somewhere to read from.
struct QueryRow {
  GATHEROPS_DEVICE QueryRow(const KernelArguments& a, const Work& work, int tile_row) {
    const int row = std::min(work.first_row + tile_row, work.rows - 1);
    exists = row == work.first_row + tile_row;
    query = row / a.group;
    token = work.first_query + query;
    head = work.kv_head * a.group + row - query * a.group;
  }

  int query;
  int token;
  int head;
  bool exists;
};

GATHEROPS_DEVICE RowSeed seed_of_row(const KernelArguments& a, const Work& work,
                                     const QueryRow& row) {
  return row_seed(a.seed_tensor.present() ? a.seed_tensor.index(0) : a.seed, work.sequence,
                  row.head, row.query);
}

/// What the dot products with the stored keys are multiplied by.
template <class Real>
GATHEROPS_DEVICE Real scale_of(const KernelArguments& a, const Work& work) {
  return static_cast<Real>(a.scale) * a.k_scale.of<Real>(work.kv_head, a.alarm);
}

/// Applies ALiBi and the mask. A key that is not the sequence's reads nothing, and its result is
/// for the caller to mask.
template <class Real>
GATHEROPS_DEVICE Real add_biases(const KernelArguments& a, const Work& work, const QueryRow& row,
                                 int key, Real score) {
  if (a.slopes.present()) {
    score -= a.slopes.get<Real>(work.sequence, row.head) *
             std::fabs(static_cast<Real>(work.q_offset + row.query - key));
  }
  if (!a.mask.present() || key >= work.keys) return score;
  Real bias = a.mask.get<Real>(work.sample, row.token, row.head, key);
  if (a.mask.dtype == DType::kBool) bias = bias != 0 ? 0 : -kInfinity<Real>;
  return bias == -kInfinity<Real> ? bias : score + bias;
}

/// The softcap of a scaled score, and then add_biases.
template <class Real>
GATHEROPS_DEVICE Real adjust_score(const KernelArguments& a, const Work& work, const QueryRow& row,
                                   int key, Real score) {
  if (a.softcap > 0)
    score = static_cast<Real>(a.softcap) * std::tanh(score / static_cast<Real>(a.softcap));
  return add_biases(a, work, row, key, score);
}

/// Writes a row's LSE if `writes_lse`, and returns what to multiply its unscaled outputs by.
template <class Real>
GATHEROPS_DEVICE Real finish_row(const KernelArguments& a, const Work& work, const QueryRow& row,
                                 Real row_max, Real row_sum, bool writes_lse) {
  const Real sink = a.sinks.present() ? a.sinks.get<Real>(row.head) : -kInfinity<Real>;
  Real origin = std::fmax(row_max, sink);
  if (origin == -kInfinity<Real>) origin = 0;
  const Real share = std::exp(row_max - origin);
  const Real denominator = row_sum * share + std::exp(sink - origin);
  if (writes_lse && a.lse.present())
    *a.lse.at<Real>(work.sample, row.token, row.head) = origin + std::log(denominator);
  const Real scale =
      static_cast<Real>(a.dropout.keep_scale) * a.v_scale.of<Real>(work.kv_head, a.alarm);
  return denominator == 0 ? 0 : share / denominator * scale;
}

template <class Real>
GATHEROPS_DEVICE Real* part_of(const KernelArguments& a, const Work& work, const QueryRow& row,
                               int split) {
  const Index first = a.parts_by_key ? work.first_key / kShortestSplit + work.sequence
                                     : Index{work.sequence} * a.splits;
  const Index at =
      ((first + split) * a.split_queries + row.query) * a.kv_heads * a.group + row.head;
  return static_cast<Real*>(a.parts) + at * (2 + a.value_channels);
}

/// With no sequence split.
KernelArguments arguments_of(const Queue& queue, const Call& call);

using LaunchBlocks = void(Queue& queue, const KernelArguments& arguments, const Config& config,
                          bool split);
LaunchBlocks launch_flash_sm80;

/// Launches the blocks of the long sequences and of the split ones, and combines the splits.
void launch_and_combine(Queue& queue, const Call& call, const Config& config, LaunchBlocks* launch);

}  // namespace gatherops::attend
