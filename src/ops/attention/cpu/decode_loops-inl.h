// The decode kernel's two inner loops. Channels lie in lanes, in the order of simd/pairs-inl.h, and
// each vector of K or V is widened once for up to four rows.

#if defined(GATHEROPS_ATTENTION_CPU_DECODE_LOOPS_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef GATHEROPS_ATTENTION_CPU_DECODE_LOOPS_INL_H
#undef GATHEROPS_ATTENTION_CPU_DECODE_LOOPS_INL_H
#else
#define GATHEROPS_ATTENTION_CPU_DECODE_LOOPS_INL_H
#endif

#include <array>

#include "ops/attention/cpu/key_walk-inl.h"
#include "simd/pairs-inl.h"
#include "simd/shuffles-inl.h"

HWY_BEFORE_NAMESPACE();
namespace gatherops::attend::HWY_NAMESPACE {

constexpr int kRowsAtOnce = 4;
/// Whether half of the registers hold a vector for each row and key of a step.
template <int kRows>
constexpr bool kStepFitsRegisters = kRows * kStepKeys <= HWY_REGISTERS / 2;

template <std::size_t kVectors, std::size_t kKeys>
using KeyVectors = std::array<std::array<Floats, kVectors>, kKeys>;

/// Not a lambda: g++ drops a call that only prefetches, unless it is forced inline.
template <class T, std::size_t kKeys>
HWY_INLINE void prefetch_each(const std::array<const T*, kKeys>& rows, Index first, Index count) {
  HWY_UNROLL(4)
  for (const T* row : rows) prefetch_bytes(row + first, count * sizeof(T));
}

/// Calls `body(first channel, vectors)` along kKeys rows, with one or two vectors of each, and
/// prefetches as much of the rows `ahead`.
template <class T, std::size_t kKeys, class Body>
HWY_INLINE void read_rows(const std::array<const T*, kKeys>& rows,
                          const std::array<const T*, kKeys>& ahead, Index channels,
                          const Body& body) {
  constexpr Index kChunk = std::max<Index>(kPairLanes, kCacheLine / sizeof(T));
  const auto read_pairs = [&](Index first) HWY_ATTR {
    KeyVectors<2, kKeys> pairs;
    HWY_UNROLL(4)
    for (std::size_t j = 0; j < kKeys; ++j) {
      const Pair pair = load_pair(rows[j] + first);
      pairs[j] = std::is_same_v<T, float> ? Pair{in_register(pair[0]), in_register(pair[1])} : pair;
    }
    body(first, pairs);
  };
  Index first = 0;
  for (; first + kChunk <= channels; first += kChunk) {
    prefetch_each(ahead, first, kChunk);
    HWY_UNROLL(2)
    for (Index i = 0; i < kChunk; i += kPairLanes) read_pairs(first + i);
  }
  if (first == channels) [[likely]]
    return;
  prefetch_each(ahead, first, kChunk);
  for (; kChunk > kPairLanes && first + kPairLanes <= channels; first += kPairLanes)
    read_pairs(first);
  for (; first < channels; first += kLanes) {
    KeyVectors<1, kKeys> last;
    HWY_UNROLL(4)
    for (std::size_t j = 0; j < kKeys; ++j) last[j] = {load(rows[j] + first, channels - first)};
    body(first, last);
  }
}

/// The rows of some of a step's keys.
template <class T, class... Keys>
HWY_INLINE std::array<const T*, sizeof...(Keys)> rows_of(const Pass& pass, const Step* step,
                                                         Keys... keys) {
  return {pass.row<T>(step, keys)...};
}

/// Queries or sums, in blocks that are each [vectors, rows of the block, kLanes]. One pointer then
/// reaches all of a block's rows.
struct RowBlocks {
  float* data;
  Index stride;  ///< Floats for each row.

  [[nodiscard]] HWY_INLINE float* vector(Index first_row, Index block_rows, Index row,
                                         Index channel) const {
    return data + first_row * stride + channel * block_rows + row * kLanes;
  }
};

/// The dot products of kRows queries with some keys, before the sum over lanes.
template <class T, int kRows, class... Keys>
HWY_INLINE auto dot_keys(const Pass& pass, const Step* step, RowBlocks queries, Index channels,
                         Keys... keys) {
  std::array<std::array<Floats, sizeof...(Keys)>, kRows> dots;
  HWY_UNROLL(4)
  for (auto& row : dots) {
    HWY_UNROLL(4)
    for (Floats& dot : row) dot = hn::Zero(kFloats);
  }
  const Index block = step->row;
  read_rows(rows_of<T>(pass, step, keys...), rows_of<T>(pass, step + pass.lead, keys...), channels,
            [&]<std::size_t kVectors, std::size_t kKeys>(
                Index first, const KeyVectors<kVectors, kKeys>& key) HWY_ATTR {
              HWY_UNROLL(2)
              for (std::size_t v = 0; v < kVectors; ++v) {
                HWY_UNROLL(4)
                for (int r = 0; r < kRows; ++r) {
                  const Floats query =
                      in_register(load(queries.vector(block, kRows, r, first + v * kLanes)));
                  HWY_UNROLL(4)
                  for (std::size_t j = 0; j < kKeys; ++j)
                    dots[r][j] = hn::MulAdd(query, key[j][v], dots[r][j]);
                }
              }
            });
  return dots;
}

/// Writes `scores`, [rows, kDecodeKeys].
template <class T, int kRows>
HWY_NOINLINE void score_keys(Pass pass, RowBlocks queries, Index channels, float* scores) {
  for (const Step* step = pass.begin; step != pass.end; ++step) {
    pass.touch_page();
    std::array<std::array<Floats, kRows>, 2> folded;  // Of the even and the odd keys.
    if constexpr (kStepFitsRegisters<kRows>) {
      const auto dots = dot_keys<T, kRows>(pass, step, queries, channels, 0, 1, 2, 3);
      HWY_UNROLL(4)
      for (int r = 0; r < kRows; ++r) {
        folded[0][r] = fold_together(dots[r][0], dots[r][2]);
        folded[1][r] = fold_together(dots[r][1], dots[r][3]);
      }
    } else {
      HWY_UNROLL(1)
      for (int j = 0; j < 2; ++j) {
        const auto dots = dot_keys<T, kRows>(pass, step, queries, channels, j, j + 2);
        HWY_UNROLL(4)
        for (int r = 0; r < kRows; ++r) folded[j][r] = fold_together(dots[r][0], dots[r][1]);
      }
    }
    float* const to = scores + step->row * kDecodeKeys + step->key;
    HWY_UNROLL(4)
    for (int r = 0; r < kRows; ++r) {
      hn::Store(add_blocks(kFloats, fold_together(folded[0][r], folded[1][r])), kFour,
                to + r * kDecodeKeys);
    }
  }
}

/// Adds the values, times `weights` of [rows, kDecodeKeys], to `sums`.
template <class T, int kRows>
HWY_NOINLINE void add_values(Pass pass, RowBlocks sums, Index channels, const float* weights) {
  for (const Step* step = pass.begin; step != pass.end; ++step) {
    pass.touch_page();
    const float* const from = weights + step->row * kDecodeKeys + (step->key - kDecodeKeys);
    const auto broadcast = [&](int r, int j)
                               HWY_ATTR { return hn::Set(kFloats, from[r * kDecodeKeys + j]); };
    std::array<std::array<Floats, kStepKeys>, kRows> held;
    if constexpr (kStepFitsRegisters<kRows>) {
      HWY_UNROLL(4)
      for (int r = 0; r < kRows; ++r) {
        HWY_UNROLL(4)
        for (int j = 0; j < kStepKeys; ++j) held[r][j] = broadcast(r, j);
      }
    }
    const Index block = step->row;
    read_rows(rows_of<T>(pass, step, 0, 1, 2, 3), rows_of<T>(pass, step + pass.lead, 0, 1, 2, 3),
              channels,
              [&]<std::size_t kVectors>(Index first, const KeyVectors<kVectors, kStepKeys>& value)
                  HWY_ATTR {
                    HWY_UNROLL(4)
                    for (int r = 0; r < kRows; ++r) {
                      float* const to = sums.vector(block, kRows, r, first);
                      std::array<Floats, kVectors> sum;
                      HWY_UNROLL(2)
                      for (std::size_t v = 0; v < kVectors; ++v)
                        sum[v] = load(to + v * kRows * kLanes);
                      HWY_UNROLL(4)
                      for (int j = 0; j < kStepKeys; ++j) {
                        Floats weight;
                        if constexpr (kStepFitsRegisters<kRows> && kVectors == 2) {
                          weight = held[r][j];
                        } else {
                          weight = broadcast(r, j);
                        }
                        HWY_UNROLL(2)
                        for (std::size_t v = 0; v < kVectors; ++v)
                          sum[v] = hn::MulAdd(weight, value[j][v], sum[v]);
                      }
                      HWY_UNROLL(2)
                      for (std::size_t v = 0; v < kVectors; ++v)
                        store(sum[v], to + v * kRows * kLanes);
                    }
                  });
  }
}

}  // namespace gatherops::attend::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
