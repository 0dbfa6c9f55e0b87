// Attention on tensor cores, in the manner of FlashAttention-2 (Dao, 2023). A warp keeps its rows'
// scores and outputs in registers, while the next tile of K and V arrives in shared memory. Decode
// is the same kernel with one warp to a block.

#include <numbers>

#include "cuda/shared_tile.h"
#include "ops/attention/cuda/work.h"

namespace gatherops::attend {
namespace {

/// Heads are padded with zeros to kHead channels.
template <class Element, int kHeadSize, bool kSplitKeys, bool kPlainScores = false>
struct Shape {
  using T = Element;
  static constexpr int kHead = kHeadSize;
  static constexpr bool kSplit = kSplitKeys;
  static constexpr bool kOnlyPlain = kPlainScores;
  static constexpr int kThreads = kSplit ? kWarp : 4 * kWarp;
  /// Of 16 rows, for each warp. Two halve the reads of shared memory, but at 128 channels they
  /// leave no registers for the rarer options.
  static constexpr int kRowTiles = !kSplit && (kHead == 64 || kOnlyPlain) ? 2 : 1;
  static constexpr int kRows = kThreads / kWarp * kRowTiles * 16;
  static constexpr int kKeys = kSplit || kHead > 128 ? 32 : 64;
};

/// Such scores are never scaled: the scale joins the factor in the exponent.
constexpr bool has_plain_scores(const KernelArguments& a) {
  return a.scale > 1e-30 && a.softcap == 0 && !a.slopes.present() && !a.mask.present();
}

template <class S>
struct Shared {
  using KeyTile = SharedTile<typename S::T, S::kKeys, S::kHead>;
  SharedTile<typename S::T, S::kRows, S::kHead> q;
  std::array<KeyTile, 2> k;
  std::array<KeyTile, 2> v;
  std::array<std::array<KeyPlace, S::kKeys>, 2> places;
  // Here these cost no registers.
  Work work;
  int first_query;
  std::array<std::uint8_t, S::kRows> queries;  // Each row's, counted from the first.
  int clear_begin;                             // Every row sees the keys between these two.
  int clear_end;
  bool broken;
};

template <class S, int kColumns>
using Fragments = std::array<std::array<std::array<float, 4>, kColumns / 8>, S::kRowTiles>;

/// For each of a lane's rows: [row tile][upper or lower half].
template <class S>
using PerRow = std::array<std::array<float, 2>, S::kRowTiles>;

template <class S>
GATHEROPS_DEVICE int first_row_of(int row_tile) {
  return (warp_index() * S::kRowTiles + row_tile) * 16;
}

template <class S>
GATHEROPS_DEVICE void start_queries(const KernelArguments& a, Shared<S>& shared) {
  constexpr int kPacks = S::kHead / 8;
  const int pack = thread_index() % kPacks;
  GATHEROPS_NO_UNROLL
  for (int i = thread_index() / kPacks; i < S::kRows; i += S::kThreads / kPacks) {
    const QueryRow row(a, shared.work, i);
    const bool valid = 8 * pack < a.channels;
    start_copy(shared.q.pack_at(i, pack),
               a.q.at<typename S::T>(shared.work.sample, row.token, row.head, valid ? 8 * pack : 0),
               valid);
  }
}

template <class S>
GATHEROPS_DEVICE void note_queries(const KernelArguments& a, Shared<S>& shared) {
  if (thread_index() >= S::kRows) return;
  const Work& work = shared.work;
  const int first = QueryRow(a, work, 0).query;
  const int own = QueryRow(a, work, thread_index()).query;
  shared.queries[thread_index()] = static_cast<std::uint8_t>(own - first);
  if (thread_index() < S::kRows - 1) return;
  shared.first_query = first;
  shared.clear_begin = std::max(work.key_begin, own + work.first_seen);
  shared.clear_end = std::min(work.key_end, first + work.end_seen);
}

template <class S>
GATHEROPS_DEVICE void start_keys(const KernelArguments& a, Shared<S>& shared, int stage) {
  using T = S::T;
  Shared<S>::KeyTile::template for_each_pack<S::kThreads>([&](int key, int pack) {
    const KeyPlace place = shared.places[stage][key];
    const int channel = 8 * pack;
    const bool exists = place.k != KeyPlace::kNowhere;
    start_copy(shared.k[stage].pack_at(key, pack),
               static_cast<const T*>(a.k.data) + (exists ? place.k + channel : 0),
               exists && channel < a.channels);
    start_copy(shared.v[stage].pack_at(key, pack),
               static_cast<const T*>(a.v.data) + (exists ? place.v + channel : 0),
               exists && channel < a.value_channels);
  });
}

template <class S>
GATHEROPS_DEVICE Fragments<S, S::kKeys> score(const Shared<S>& shared, int stage) {
  Fragments<S, S::kKeys> scores{};
  GATHEROPS_UNROLL
  for (int c = 0; c < S::kHead; c += 16) {
    std::array<Words, S::kRowTiles> q;
    GATHEROPS_UNROLL
    for (int m = 0; m < S::kRowTiles; ++m)
      q[m] = shared.q.template load_block<false>(first_row_of<S>(m), c);
    GATHEROPS_UNROLL
    for (int n = 0; n < S::kKeys / 16; ++n) {
      const Words k = shared.k[stage].template load_block<false>(16 * n, c);
      GATHEROPS_UNROLL
      for (int m = 0; m < S::kRowTiles; ++m) {
        mma<typename S::T>(scores[m][2 * n], q[m], k[0], k[2]);
        mma<typename S::T>(scores[m][2 * n + 1], q[m], k[1], k[3]);
      }
    }
  }
  return scores;
}

/// Scales the scores and applies the rarer options. Unrolled, this would be most of the kernel. An
/// index that varies would move the scores to local memory, so they are rotated past it instead.
template <class S>
GATHEROPS_DEVICE void adjust(const KernelArguments& a, const Work& work, int first_key,
                             Fragments<S, S::kKeys>& scores) {
  constexpr int kTiles = S::kKeys / 8;
  GATHEROPS_UNROLL
  for (int r = 0; r < 2 * S::kRowTiles; ++r) {
    auto& tiles = scores[r / 2];
    const int i = r % 2 * 2;
    const QueryRow row(a, work, first_row_of<S>(r / 2) + sum_row(i));
    GATHEROPS_NO_UNROLL
    for (int key = first_key + sum_column(0); key < first_key + S::kKeys; key += 8) {
      GATHEROPS_UNROLL
      for (int j = 0; j < 2; ++j) {
        const float adjusted =
            adjust_score(a, work, row, key + j, tiles[0][i + j] * static_cast<float>(a.scale));
        GATHEROPS_UNROLL
        for (int n = 0; n + 1 < kTiles; ++n) tiles[n][i + j] = tiles[n + 1][i + j];
        tiles[kTiles - 1][i + j] = adjusted;
      }
    }
  }
}

template <class S>
GATHEROPS_DEVICE void hide_unseen(const Shared<S>& shared, int first_key,
                                  Fragments<S, S::kKeys>& scores) {
  const int own_key = first_key + sum_column(0);
  GATHEROPS_UNROLL
  for (int r = 0; r < 2 * S::kRowTiles; ++r) {
    const int i = r % 2 * 2;
    const int query = shared.queries[first_row_of<S>(r / 2) + sum_row(i)] + shared.first_query;
    const int begin = std::max(shared.work.key_begin, query + shared.work.first_seen) - own_key;
    const int end = std::min(shared.work.key_end, query + shared.work.end_seen) - own_key;
    GATHEROPS_UNROLL
    for (int j = 0; j < S::kKeys / 4; ++j) {
      const int column = j / 2 * 8 + j % 2;
      if (column < begin || column >= end) scores[r / 2][j / 2][i + j % 2] = -kInfinity<float>;
    }
  }
}

/// The online softmax: turns scores into weights, and rescales what is summed so far.
template <class S>
GATHEROPS_DEVICE void weigh(float to_exponent, Fragments<S, S::kKeys>& scores, PerRow<S>& most,
                            PerRow<S>& sums, Fragments<S, S::kHead>& outputs) {
  GATHEROPS_UNROLL
  for (int r = 0; r < 2 * S::kRowTiles; ++r) {
    const int m = r / 2;
    const int i = r % 2 * 2;
    float top = most[m][r % 2];
    GATHEROPS_UNROLL
    for (const auto& tile : scores[m]) top = std::fmax(top, std::fmax(tile[i], tile[i + 1]));
    top = max_of_lanes(top, 4);
    const float base = top == -kInfinity<float> ? 0 : top;
    const float keep = fast_exp2((most[m][r % 2] - base) * to_exponent);
    most[m][r % 2] = top;
    float sum = 0;
    GATHEROPS_UNROLL
    for (auto& tile : scores[m]) {
      tile[i] = fast_exp2((tile[i] - base) * to_exponent);
      tile[i + 1] = fast_exp2((tile[i + 1] - base) * to_exponent);
      sum += tile[i] + tile[i + 1];
    }
    sums[m][r % 2] = sums[m][r % 2] * keep + sum;
    GATHEROPS_UNROLL
    for (auto& tile : outputs[m]) {
      tile[i] *= keep;
      tile[i + 1] *= keep;
    }
  }
}

template <class S>
using Weights = std::array<std::array<Words, S::kRowTiles>, S::kKeys / 16>;

/// Two tiles of sums lie in the lanes just as one left operand does.
template <class S>
GATHEROPS_DEVICE Weights<S> narrow_weights(const Fragments<S, S::kKeys>& wide) {
  using T = S::T;
  Weights<S> weights;
  GATHEROPS_UNROLL
  for (int k = 0; k < S::kKeys / 16; ++k) {
    GATHEROPS_UNROLL
    for (int m = 0; m < S::kRowTiles; ++m) {
      const auto& left = wide[m][2 * k];
      const auto& right = wide[m][2 * k + 1];
      weights[k][m] = {narrow_pair<T>(left[0], left[1]), narrow_pair<T>(left[2], left[3]),
                       narrow_pair<T>(right[0], right[1]), narrow_pair<T>(right[2], right[3])};
    }
  }
  return weights;
}

template <class S>
GATHEROPS_DEVICE void add_values(const Shared<S>& shared, int stage, const Weights<S>& weights,
                                 Fragments<S, S::kHead>& outputs) {
  using T = S::T;
  GATHEROPS_UNROLL
  for (int k = 0; k < S::kKeys / 16; ++k) {
    GATHEROPS_UNROLL
    for (int n = 0; n < S::kHead / 16; ++n) {
      const Words v = shared.v[stage].template load_block<true>(16 * k, 16 * n);
      GATHEROPS_UNROLL
      for (int m = 0; m < S::kRowTiles; ++m) {
        mma<T>(outputs[m][2 * n], weights[k][m], v[0], v[1]);
        mma<T>(outputs[m][2 * n + 1], weights[k][m], v[2], v[3]);
      }
    }
  }
}

template <class S>
GATHEROPS_DEVICE void write_rows(const KernelArguments& a, const Shared<S>& shared, float unit,
                                 const PerRow<S>& most, const PerRow<S>& sums,
                                 const Fragments<S, S::kHead>& outputs) {
  using T = S::T;
  const Work& work = shared.work;
  GATHEROPS_UNROLL
  for (int r = 0; r < 2 * S::kRowTiles; ++r) {
    const int m = r / 2;
    const int i = r % 2 * 2;
    const float sum = sum_of_lanes(shared.broken ? kNaN<float> : sums[m][r % 2], 4);
    const float top = most[m][r % 2] * unit;
    const QueryRow row(a, work, first_row_of<S>(m) + sum_row(i));
    if (!row.exists) continue;
    const bool leads = sum_column(0) == 0;
    if (S::kSplit && work.splits > 1) {
      auto* const part = part_of<float>(a, work, row, work.split);
      if (leads) {
        part[0] = top;
        part[1] = sum;
      }
      GATHEROPS_UNROLL
      for (int j = 0; j < S::kHead / 4; ++j) {
        const int c = j / 2 * 8 + sum_column(j % 2);
        if (c < a.value_channels) part[2 + c] = outputs[m][j / 2][i + j % 2];
      }
      continue;
    }
    const float factor = finish_row(a, work, row, top, sum, leads);
    auto* const to =
        reinterpret_cast<std::uint32_t*>(a.output.at<T>(work.sample, row.token, row.head));
    GATHEROPS_UNROLL
    for (int n = 0; n < S::kHead / 8; ++n) {
      if (8 * n >= a.value_channels) continue;
      to[4 * n + lane_index() % 4] =
          narrow_pair<T>(outputs[m][n][i] * factor, outputs[m][n][i + 1] * factor);
    }
  }
}

template <class S>
__global__ void __launch_bounds__(S::kThreads, 1)
    flash_kernel(const __grid_constant__ KernelArguments a) {
  auto& shared = *reinterpret_cast<Shared<S>*>(shared_memory());
  if (thread_index() == 0) {
    shared.work = find_work<S::kRows>(a, block_index(), S::kSplit);
    shared.broken = shared.work.broken;
  }
  sync_block();
  const Work& work = shared.work;
  if (work.rows == 0) return;

  // Each key of a tile has a thread that finds it, two tiles ahead.
  const int begin = work.key_begin / S::kKeys * S::kKeys;
  start_queries(a, shared);
  note_queries(a, shared);
  for (int stage = 0; stage < 2 && thread_index() < S::kKeys; ++stage) {
    const int key = begin + stage * S::kKeys + thread_index();
    shared.places[stage][thread_index()] =
        place_of_key(a, work, key, sample_of_key(a, work, key), shared.broken);
  }
  sync_block();
  start_keys(a, shared, 0);
  close_copy_group();

  const bool is_plain = S::kOnlyPlain || has_plain_scores(a);
  const float unit = is_plain ? static_cast<float>(a.scale) : 1;
  Fragments<S, S::kHead> outputs{};
  PerRow<S> sums{};  // Of this lane's keys.
  PerRow<S> most;
  GATHEROPS_UNROLL
  for (auto& halves : most) halves = {-kInfinity<float>, -kInfinity<float>};

  GATHEROPS_NO_UNROLL
  for (int first = begin, stage = 0; first < work.key_end; first += S::kKeys, stage ^= 1) {
    finish_copies<0>();
    sync_block();
    if (first + S::kKeys < work.key_end) start_keys(a, shared, stage ^ 1);
    close_copy_group();

    Fragments<S, S::kKeys> scores = score(shared, stage);
    if (!is_plain) adjust<S>(a, work, first, scores);
    if (first < shared.clear_begin || first + S::kKeys > shared.clear_end)
      hide_unseen(shared, first, scores);
    weigh<S>(unit * std::numbers::log2e_v<float>, scores, most, sums, outputs);
    const Weights<S> weights = narrow_weights<S>(scores);

    // Registers are free only now, and the last product hides the page table's latency.
    const int thread = thread_index_again();
    const int later = first + 2 * S::kKeys + thread;
    const Index sample = thread < S::kKeys ? sample_of_key(a, work, later) : 0;
    add_values(shared, stage, weights, outputs);
    if (thread < S::kKeys)
      shared.places[stage][thread] = place_of_key(a, work, later, sample, shared.broken);
  }
  finish_copies<0>();
  sync_block();
  write_rows(a, shared, unit, most, sums, outputs);
}

template <class S>
void launch_shape(const Queue& queue, const KernelArguments& a) {
  queue.launch(flash_kernel<S>,
               {block_count(a, S::kRows, S::kSplit), S::kThreads, sizeof(Shared<S>)}, a);
}

template <class T, bool kSplit>
void launch_for_head(const Queue& queue, const KernelArguments& a) {
  const int head = std::max(a.channels, a.value_channels);
  if (head <= 64) return launch_shape<Shape<T, 64, kSplit>>(queue, a);
  if (head <= 128 && !kSplit && has_plain_scores(a))
    return launch_shape<Shape<T, 128, false, true>>(queue, a);
  if (head <= 128) return launch_shape<Shape<T, 128, kSplit>>(queue, a);
  launch_shape<Shape<T, 256, kSplit>>(queue, a);
}

}  // namespace

void launch_on_tensor_cores(const Queue& queue, const KernelArguments& arguments, bool split) {
  if (arguments.q.dtype == DType::kFloat16) {
    (split ? launch_for_head<Half, true> : launch_for_head<Half, false>)(queue, arguments);
  } else {
    (split ? launch_for_head<BFloat16, true> : launch_for_head<BFloat16, false>)(queue, arguments);
  }
}

}  // namespace gatherops::attend
