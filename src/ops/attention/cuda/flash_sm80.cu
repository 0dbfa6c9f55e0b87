// Attention on tensor cores, in the manner of FlashAttention-2 (Dao, 2023). A warp keeps its rows'
// scores and outputs in registers, while the next tile of K and V arrives in shared memory. Decode
// is the same kernel with one warp to a block. A cache of 8 bits is widened tile by tile, on its
// way through shared memory.

#include <numbers>
#include <utility>

#include "ops/attention/cuda/softmax.h"
#include "ops/attention/cuda/work.h"

namespace gatherops::attend {
namespace {

/// The element types, and one of kFlashTiles. The cache holds Q's type, or bytes of either kind.
template <class QType, class CacheType, std::size_t kTile>
struct Shape {
  using Q = QType;
  using Cache = CacheType;
  static constexpr bool kWidens = sizeof(Cache) == 1;
  static constexpr int kHead = kFlashTiles[kTile].head;
  static constexpr int kThreads = kFlashTiles[kTile].warps * kWarp;
  static constexpr int kWarpRows = kFlashTiles[kTile].warp_rows;
  static constexpr int kRows = kFlashTiles[kTile].rows();
  static constexpr int kKeys = kFlashTiles[kTile].keys;
  static constexpr bool kSplit = kFlashTiles[kTile].splits_keys;
  static constexpr bool kOnlyPlain = kFlashTiles[kTile].only_plain_scores;
};

/// K or V: two stages as they are stored, and the tile that tensor cores read.
template <class S, bool = S::kWidens>
struct KeyTiles {
  std::array<SharedTile<typename S::Q, S::kKeys, S::kHead>, 2> stages;

  [[nodiscard]] GATHEROPS_DEVICE const auto& operand(int stage) const { return stages[stage]; }
};

template <class S>
struct KeyTiles<S, true> {
  using Stored = SharedTile<typename S::Cache, S::kKeys, S::kHead>;
  std::array<Stored, 2> stages;
  SharedTile<typename S::Q, S::kKeys, S::kHead> wide;

  [[nodiscard]] GATHEROPS_DEVICE const auto& operand(int /*stage*/) const { return wide; }

  template <DType kStored>
  GATHEROPS_DEVICE void widen(int stage) {
    Stored::template for_each_pack<S::kThreads>([&](int key, int pack) {
      const Words bytes = load16(stages[stage].pack_at(key, pack));
      store16_shared(wide.pack_at(key, 2 * pack),
                     widen_eight<typename S::Q, kStored>(bytes[0], bytes[1]));
      store16_shared(wide.pack_at(key, 2 * pack + 1),
                     widen_eight<typename S::Q, kStored>(bytes[2], bytes[3]));
    });
  }
};

/// Where a key's rows of K and V start, or zeros. Numbers, as a copy adds to them either way.
struct alignas(16) KeyAddresses {
  std::uintptr_t k;
  std::uintptr_t v;
};

template <class S>
GATHEROPS_DEVICE KeyAddresses addresses_of(const KernelArguments& a, KeyPlace place) {
  if (place.k == KeyPlace::kNowhere) return {};
  const auto address = [](const View<4>& view, Index at) {
    return reinterpret_cast<std::uintptr_t>(static_cast<const S::Cache*>(view.data) + at);
  };
  return {address(a.k, place.k), address(a.v, place.v)};
}

template <class S>
struct FlashShared {
  SharedTile<typename S::Q, S::kRows, S::kHead> q;
  KeyTiles<S> k;
  KeyTiles<S> v;
  std::array<std::array<KeyAddresses, S::kKeys>, 2> places;
  // Here these cost no registers.
  Work work;
  float scale;
  int first_query;
  std::array<std::uint8_t, S::kRows> queries;  // Each row's, counted from the first.
  int clear_begin;                             // Every row sees the keys between these two.
  int clear_end;
  Rule broken;
};

/// A warp's rows of the scores, and of the outputs.
template <class S>
using Scores = RegisterTile<float, S::kWarpRows, S::kKeys>;
template <class S>
using Outputs = RegisterTile<float, S::kWarpRows, S::kHead>;

template <class S>
struct SoftmaxState : OnlineSoftmax<Scores<S>> {
  Outputs<S> outputs{};
};

template <class S>
GATHEROPS_DEVICE int first_row_of_warp() {
  return warp_index() * S::kWarpRows;
}

/// The block's row that is this lane's row `i`.
template <class S>
GATHEROPS_DEVICE int block_row(int i) {
  return first_row_of_warp<S>() + Scores<S>::row_of(i);
}

template <class S>
GATHEROPS_DEVICE void start_queries(const KernelArguments& a, FlashShared<S>& shared) {
  constexpr int kPacks = S::kHead / 8;
  const int pack = thread_index() % kPacks;
  GATHEROPS_NO_UNROLL
  for (int i = thread_index() / kPacks; i < S::kRows; i += S::kThreads / kPacks) {
    const QueryRow row(a, shared.work, i);
    const bool valid = 8 * pack < a.channels;
    start_copy(shared.q.pack_at(i, pack),
               a.q.at<typename S::Q>(shared.work.sample, row.token, row.head, valid ? 8 * pack : 0),
               valid);
  }
}

template <class S>
GATHEROPS_DEVICE void note_queries(const KernelArguments& a, FlashShared<S>& shared) {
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
GATHEROPS_DEVICE void start_keys(const KernelArguments& a, FlashShared<S>& shared, int stage) {
  using T = S::Cache;
  SharedTile<T, S::kKeys, S::kHead>::template for_each_pack<S::kThreads>([&](int key, int pack) {
    const KeyAddresses place = shared.places[stage][key];
    const auto copy = [&](KeyTiles<S>& tiles, std::uintptr_t row, int channels) {
      const std::uintptr_t address = row + 16U * static_cast<std::uintptr_t>(pack);
      // NOLINTNEXTLINE(performance-no-int-to-ptr)
      const auto* const from = reinterpret_cast<const void*>(address);
      start_copy(tiles.stages[stage].pack_at(key, pack), from,
                 place.k != 0 && kPack<T> * pack < channels);
    };
    copy(shared.k, place.k, a.channels);
    copy(shared.v, place.v, a.value_channels);
  });
}

template <class S>
GATHEROPS_DEVICE void widen_keys(const KernelArguments& a, FlashShared<S>& shared, int stage) {
  GATHEROPS_NO_UNROLL
  for (int i = 0; i < 2; ++i) {
    KeyTiles<S>& tiles = i == 0 ? shared.k : shared.v;
    if (a.k.dtype == DType::kInt8) {
      tiles.template widen<DType::kInt8>(stage);
    } else {
      tiles.template widen<DType::kFloat8E4M3>(stage);
    }
  }
  sync_block();
}

/// Adds a mask of M to row `i`. Only the first `count` keys from this lane's first on exist.
template <class S, class M>
GATHEROPS_DEVICE void add_mask(const M* from, int step, int count, int i, Scores<S>& scores) {
  GATHEROPS_UNROLL
  for (int j = 0; j < Scores<S>::kLaneColumns; ++j) {
    const int column = Scores<S>::column_step(j);
    const M element = column < count ? from[Index{column} * step] : M{};
    if constexpr (sizeof(M) == 1) {
      if (element == 0) scores(i, j) = -kInfinity<float>;
    } else {
      const float bias = widen(element);
      scores(i, j) = bias == -kInfinity<float> ? bias : scores(i, j) + bias;
    }
  }
}

/// Scales the scores, and applies the softcap, ALiBi and the mask, as adjust_score does.
template <class S>
GATHEROPS_DEVICE void adjust(const KernelArguments& a, const Work& work, float scale, int first_key,
                             Scores<S>& scores) {
  if (const auto softcap = static_cast<float>(a.softcap); softcap > 0) {
    const float factor = scale / softcap;
    Scores<S>::for_each(
        [&](int i, int j) { scores(i, j) = softcap * std::tanh(scores(i, j) * factor); });
  } else {
    Scores<S>::for_each([&](int i, int j) { scores(i, j) *= scale; });
  }
  if (!a.slopes.present() && !a.mask.present()) return;
  const int key = first_key + Scores<S>::column_of(0);
  GATHEROPS_UNROLL
  for (int i = 0; i < Scores<S>::kLaneRows; ++i) {
    const QueryRow row(a, work, block_row<S>(i));
    if (a.slopes.present()) {
      const auto slope = a.slopes.get<float>(work.sequence, row.head);
      const auto ahead = static_cast<float>(key - work.q_offset - row.query);
      GATHEROPS_UNROLL
      for (int j = 0; j < Scores<S>::kLaneColumns; ++j)
        scores(i, j) -= slope * std::fabs(ahead + static_cast<float>(Scores<S>::column_step(j)));
    }
    if (!a.mask.present()) continue;
    const auto add = [&]<class M>(M) {
      add_mask<S>(a.mask.at<const M>(work.sample, row.token, row.head, key),
                  static_cast<int>(a.mask.step()), work.keys - key, i, scores);
    };
    if (a.mask.dtype == DType::kBool) {
      add(std::uint8_t{});
    } else if (a.mask.dtype == DType::kFloat32) {
      add(float{});
    } else {
      add(typename S::Q{});
    }
  }
}

/// Masks the keys outside each row's window, and outside the block's share.
template <class S>
GATHEROPS_DEVICE void mask_edges(const FlashShared<S>& shared, int first_key, Scores<S>& scores) {
  const int own_key = first_key + Scores<S>::column_of(0);
  GATHEROPS_UNROLL
  for (int i = 0; i < Scores<S>::kLaneRows; ++i) {
    const int query = shared.queries[block_row<S>(i)] + shared.first_query;
    const int begin = std::max(shared.work.key_begin, query + shared.work.first_seen) - own_key;
    const int end = std::min(shared.work.key_end, query + shared.work.end_seen) - own_key;
    GATHEROPS_UNROLL
    for (int j = 0; j < Scores<S>::kLaneColumns; ++j) {
      const int column = Scores<S>::column_step(j);
      if (column < begin || column >= end) scores(i, j) = -kInfinity<float>;
    }
  }
}

template <class S>
GATHEROPS_DEVICE void drop_weights(const KernelArguments& a, const Work& work, int first_key,
                                   Scores<S>& weights) {
  GATHEROPS_UNROLL
  for (int i = 0; i < Scores<S>::kLaneRows; ++i) {
    const RowSeed seed = seed_of_row(a, work, QueryRow(a, work, block_row<S>(i)));
    GATHEROPS_UNROLL
    for (int j = 0; j < Scores<S>::kLaneColumns; ++j) {
      if (!a.dropout.keeps(seed, first_key + Scores<S>::column_of(j))) weights(i, j) = 0;
    }
  }
}

template <class S>
GATHEROPS_DEVICE void write_rows(const KernelArguments& a, const FlashShared<S>& shared, float unit,
                                 const SoftmaxState<S>& state) {
  using T = S::Q;
  const Work& work = shared.work;
  GATHEROPS_UNROLL
  for (int i = 0; i < Outputs<S>::kLaneRows; ++i) {
    const float sum = sum_of_quad(unless_broken(a, shared.broken, state.row_sum[i]));
    const float scaled_max = state.row_max[i] * unit;
    const QueryRow row(a, work, block_row<S>(i));
    if (!row.exists) continue;
    const bool leads = Outputs<S>::column_of(0) == 0;
    if (S::kSplit && work.splits > 1) {
      auto* const part = part_of<float>(a, work, row, work.split);
      if (leads) {
        part[0] = scaled_max;
        part[1] = sum;
      }
      GATHEROPS_UNROLL
      for (int j = 0; j < Outputs<S>::kLaneColumns; ++j) {
        const int c = Outputs<S>::column_of(j);
        if (c < a.value_channels) part[2 + c] = state.outputs(i, j);
      }
      continue;
    }
    const float factor = finish_row(a, work, row, scaled_max, sum, leads);
    auto* const to =
        reinterpret_cast<std::uint32_t*>(a.output.at<T>(work.sample, row.token, row.head));
    GATHEROPS_UNROLL
    for (int j = 0; j < Outputs<S>::kLaneColumns; j += 2) {
      if (Outputs<S>::column_step(j) >= a.value_channels) continue;
      to[2 * j + lane_index() % 4] =
          narrow_pair<T>(state.outputs(i, j) * factor, state.outputs(i, j + 1) * factor);
    }
  }
}

template <class S>
__global__ void __launch_bounds__(S::kThreads, 1)
    flash_kernel(const __grid_constant__ KernelArguments a) {
  auto& shared = *reinterpret_cast<FlashShared<S>*>(shared_memory());
  if (thread_index() == 0) {
    shared.work = find_work<S::kRows>(a, block_index(), S::kSplit);
    const auto scale = scale_of<float>(a, shared.work);
    // In the exponent, a factor of zero would turn a masked score into NaN.
    shared.scale = a.plain_scores && scale < 1e-37F ? 1e-37F : scale;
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
        addresses_of<S>(a, place_of_key(a, work, key, sample_of_key(a, work, key), shared.broken));
  }
  sync_block();
  start_keys(a, shared, 0);
  close_copy_group();

  const bool is_plain = S::kOnlyPlain || a.plain_scores;
  const auto unit = [&] { return is_plain ? shared.scale : 1; };
  SoftmaxState<S> state;

  GATHEROPS_NO_UNROLL
  for (int first = begin, stage = 0; first < work.key_end; first += S::kKeys, stage ^= 1) {
    finish_copies<0>();
    sync_block();
    if (first + S::kKeys < work.key_end) start_keys(a, shared, stage ^ 1);
    close_copy_group();

    if constexpr (S::kWidens) widen_keys(a, shared, stage);

    Scores<S> scores{};
    add_product_transposed(scores, shared.q, first_row_of_warp<S>(), shared.k.operand(stage));
    if (!is_plain) adjust<S>(a, work, shared.scale, first, scores);
    if (first < shared.clear_begin || first + S::kKeys > shared.clear_end)
      mask_edges(shared, first, scores);
    scale_rows(state.outputs, state.weigh(unit() * std::numbers::log2e_v<float>, scores));
    if (!S::kOnlyPlain && a.dropout.active()) drop_weights<S>(a, work, first, scores);
    const auto weights = to_operand<typename S::Q>(scores);

    // Registers are free only now, and the last product hides the page table's latency.
    const int thread = thread_index_again();
    const int later = first + 2 * S::kKeys + thread;
    const Index sample = thread < S::kKeys ? sample_of_key(a, work, later) : 0;
    add_product(state.outputs, weights, shared.v.operand(stage));
    if (thread < S::kKeys)
      shared.places[stage][thread] =
          addresses_of<S>(a, place_of_key(a, work, later, sample, shared.broken));
  }
  finish_copies<0>();
  sync_block();
  write_rows(a, shared, unit(), state);
}

template <class T, class Cache, std::size_t kTile>
void launch_shape(const Queue& queue, const KernelArguments& a) {
  using S = Shape<T, Cache, kTile>;
  static_assert(sizeof(FlashShared<S>) <= kFlashTiles[kTile].shared_bytes());
  queue.launch(flash_kernel<S>,
               {block_count(a, S::kRows, S::kSplit), S::kThreads, sizeof(FlashShared<S>)}, a);
}

template <class T, std::size_t kTile>
void launch_tile(const Queue& queue, const KernelArguments& a) {
  if (!is_quantized(a.k.dtype)) return launch_shape<T, T, kTile>(queue, a);
  if constexpr (kFlashTiles[kTile].only_plain_scores) {
    unsupported(a.k.dtype);
  } else {
    launch_shape<T, std::byte, kTile>(queue, a);
  }
}

template <class T, std::size_t... kTiles>
auto launchers(std::index_sequence<kTiles...> /*tiles*/) {
  return std::array{&launch_tile<T, kTiles>...};
}

}  // namespace

void launch_flash_sm80(Queue& queue, const KernelArguments& a, const Config& config, bool split) {
  const Index tile = config[split ? "split_tile" : "long_tile"];
  with_half_type(a.q.dtype, [&]<class T>(T) {
    launchers<T>(std::make_index_sequence<kFlashTiles.size()>()).at(tile)(queue, a);
  });
}

void flash_sm80(Queue& queue, const Call& call, const Config& config) {
  launch_and_combine(queue, call, config, launch_flash_sm80);
}

}  // namespace gatherops::attend
