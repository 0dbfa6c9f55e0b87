// The decode kernel's two inner loops. Channels lie in lanes, in the order of simd/pairs-inl.h, and
// each vector of K or V is widened once for up to four rows.

#if defined(GATHEROPS_ATTENTION_CPU_DECODE_LOOPS_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef GATHEROPS_ATTENTION_CPU_DECODE_LOOPS_INL_H
#undef GATHEROPS_ATTENTION_CPU_DECODE_LOOPS_INL_H
#else
#define GATHEROPS_ATTENTION_CPU_DECODE_LOOPS_INL_H
#endif

#include <array>

#include "ops/attention/cpu/common-inl.h"
#include "ops/attention/cpu/prefetch.h"
#include "simd/blocks-inl.h"
#include "simd/pairs-inl.h"
#include "simd/shuffles-inl.h"

HWY_BEFORE_NAMESPACE();
namespace gatherops::attend::HWY_NAMESPACE {

constexpr Index kDecodeKeys = 16;
constexpr int kRowsAtOnce = 4;
/// Half of the registers hold sums.
constexpr int kSums = HWY_REGISTERS / 2;
using KeyAddresses = std::array<const std::byte*, kDecodeKeys>;

/// One head's rows of K or V in a tile, read four at a time. Rows of zeros fill the last four.
struct KeyRows {
  const std::byte* const* addresses;
  Index offset;  ///< In bytes, from each address.
  Index fours;

  /// Whole tiles are read in Gray-code order. A steady stride would send the hardware prefetcher
  /// past the end of each page, which costs a tenth of the bandwidth.
  [[nodiscard]] Index first_of(Index turn) const {
    return 4 * (4 * fours == kDecodeKeys ? turn ^ (turn >> 1) : turn);
  }

  template <class T>
  [[nodiscard]] const T* row(Index key) const {
    return reinterpret_cast<const T*>(addresses[key] + offset);
  }
};

/// The next tile's K and V. Two streams draw more from memory than one.
struct Ahead {
  SpanPrefetcher::Cursor k;
  SpanPrefetcher::Cursor v;

  /// Asks for as many bytes as a kernel has just read.
  template <std::size_t kBytes>
  HWY_INLINE void keep_pace() {
    constexpr auto kLines = static_cast<int>(ceil_div(kBytes, 2 * kCacheLine));
    k.step<kLines>();
    v.step<kLines>();
  }
};

template <int kOuter, int kInner>
HWY_INLINE std::array<std::array<Floats, kInner>, kOuter> zeros() {
  std::array<std::array<Floats, kInner>, kOuter> vectors;
  HWY_UNROLL(4)
  for (auto& row : vectors) {
    HWY_UNROLL(4)
    for (Floats& vector : row) vector = hn::Zero(kFloats);
  }
  return vectors;
}

/// The dot products of kRows queries with kKeys keys, before the sum over lanes.
template <class T, int kRows, int kKeys>
HWY_INLINE std::array<std::array<Floats, kKeys>, kRows> dot_keys(
    const std::array<const T*, kKeys>& keys, const float* queries, Index query_stride,
    Index channels, Ahead& ahead) {
  auto dots = zeros<kRows, kKeys>();
  const auto add = [&](Index channel, const auto& read_key) HWY_ATTR {
    std::array<Floats, kKeys> key;
    HWY_UNROLL(4)
    for (int j = 0; j < kKeys; ++j) key[j] = in_register(read_key(keys[j]));
    HWY_UNROLL(4)
    for (int r = 0; r < kRows; ++r) {
      const Floats query = in_register(load(queries + r * query_stride + channel));
      HWY_UNROLL(4)
      for (int j = 0; j < kKeys; ++j) dots[r][j] = hn::MulAdd(query, key[j], dots[r][j]);
    }
  };
  const auto add_pair = [&](Index first) HWY_ATTR {
    add(first, [&](const T* key) HWY_ATTR { return load_pair(key + first)[0]; });
    add(first + kLanes, [&](const T* key) HWY_ATTR { return load_pair(key + first)[1]; });
  };
  Index first = 0;
  for (; first + 2 * kPairLanes <= channels; first += 2 * kPairLanes) {
    ahead.keep_pace<2 * kPairLanes * kKeys * sizeof(T)>();
    add_pair(first);
    add_pair(first + kPairLanes);
  }
  if (first < channels) [[unlikely]] {
    ahead.keep_pace<kKeys * kPairLanes * sizeof(T)>();
    if (first + kPairLanes <= channels) {
      add_pair(first);
      first += kPairLanes;
    }
    for (; first < channels; first += kLanes) {
      add(first, [&](const T* key) HWY_ATTR { return load(key + first, channels - first); });
    }
  }
  return dots;
}

/// Writes `scores`, [kRows, kDecodeKeys].
template <class T, int kRows>
HWY_NOINLINE void score_keys(const KeyRows& keys, const float* queries, Index query_stride,
                             Index channels, float* scores, Ahead& lookahead) {
  Ahead ahead = lookahead;
  for (Index turn = 0; turn < keys.fours; ++turn) {
    const Index first = keys.first_of(turn);
    const auto key = [&](int j) { return keys.row<T>(first + j); };
    std::array<std::array<Floats, kRows>, 2> folded;  // Of the even and the odd keys.
    if constexpr (4 * kRows <= kSums) {
      const auto dots = dot_keys<T, kRows, 4>({key(0), key(1), key(2), key(3)}, queries,
                                              query_stride, channels, ahead);
      HWY_UNROLL(4)
      for (int r = 0; r < kRows; ++r) {
        folded[0][r] = fold_together(dots[r][0], dots[r][2]);
        folded[1][r] = fold_together(dots[r][1], dots[r][3]);
      }
    } else {
      HWY_UNROLL(1)
      for (int j = 0; j < 2; ++j) {
        const auto dots =
            dot_keys<T, kRows, 2>({key(j), key(j + 2)}, queries, query_stride, channels, ahead);
        HWY_UNROLL(4)
        for (int r = 0; r < kRows; ++r) folded[j][r] = fold_together(dots[r][0], dots[r][1]);
      }
    }
    HWY_UNROLL(4)
    for (int r = 0; r < kRows; ++r) {
      hn::Store(add_blocks(kFloats, fold_together(folded[0][r], folded[1][r])), kFour,
                scores + r * kDecodeKeys + first);
    }
  }
  lookahead = ahead;
}

/// Some rows' weights for a tile, [rows, kDecodeKeys], and the sums that they add to.
struct Weighted {
  const float* weights;
  const float* rescale;  ///< Each row's sums are first multiplied by this.
  float* sums;
  Index sums_stride;
};

template <class T, int kRows, class Block>
HWY_INLINE void add_block(const KeyRows& values, const Block block, const Weighted& rows,
                          Ahead& ahead) {
  constexpr int kVectors = Block::kVectors;
  auto fresh = zeros<kRows, kVectors>();
  for (Index turn = 0; turn < values.fours; ++turn) {
    const Index first = values.first_of(turn);
    ahead.keep_pace<4 * kLanes * kVectors * sizeof(T)>();
    HWY_UNROLL(4)
    for (const int j : {0, 1, 3, 2}) {
      const T* const row = values.row<T>(first + j) + block.first;
      std::array<Floats, kVectors> value;
      HWY_UNROLL(4)
      for (int v = 0; v < kVectors; ++v) {
        value[v] = kVectors > 1 ? load_pair(row + v / 2 * kPairLanes)[v % 2] : block.load(row, 0);
      }
      HWY_UNROLL(4)
      for (int r = 0; r < kRows; ++r) {
        const Floats weight = hn::Set(kFloats, rows.weights[r * kDecodeKeys + first + j]);
        HWY_UNROLL(4)
        for (int v = 0; v < kVectors; ++v) fresh[r][v] = hn::MulAdd(weight, value[v], fresh[r][v]);
      }
    }
  }
  HWY_UNROLL(4)
  for (int r = 0; r < kRows; ++r) {
    const Floats rescale = hn::Set(kFloats, rows.rescale[r]);
    HWY_UNROLL(4)
    for (int v = 0; v < kVectors; ++v) {
      float* const sum = rows.sums + r * rows.sums_stride + block.first + v * kLanes;
      store(hn::MulAdd(rescale, load(sum), fresh[r][v]), sum);
    }
  }
}

template <class T, int kRows>
HWY_NOINLINE void add_values(const KeyRows& tile, Index channels, const Weighted& weighted,
                             Ahead& lookahead) {
  constexpr int kVectors = 4 * kRows <= kSums ? 4 : 2;
  // Copies cannot alias the sums.
  const KeyRows values = tile;
  const Weighted rows = weighted;
  Ahead ahead = lookahead;
  Index first = 0;
  for (; first + kVectors * kLanes <= channels; first += kVectors * kLanes) {
    add_block<T, kRows>(values, WholeVectors<kVectors>{first}, rows, ahead);
  }
  if (kVectors > 2 && first + kPairLanes <= channels) {
    add_block<T, kRows>(values, WholeVectors<2>{first}, rows, ahead);
    first += kPairLanes;
  }
  for (; first < channels; first += kLanes) {
    add_block<T, kRows>(values, PartialVector{.first = first, .lanes = channels - first}, rows,
                        ahead);
  }
  lookahead = ahead;
}

}  // namespace gatherops::attend::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
