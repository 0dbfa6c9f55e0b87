// Moves rows of any dtype and strides to and from dense float rows, so that kernels are written
// once, for floats.

#if defined(GATHEROPS_SIMD_ROWS_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef GATHEROPS_SIMD_ROWS_INL_H
#undef GATHEROPS_SIMD_ROWS_INL_H
#else
#define GATHEROPS_SIMD_ROWS_INL_H
#endif

#include <algorithm>
#include <array>
#include <cstdint>

#include "core/rows.h"
#include "simd/floats-inl.h"

HWY_BEFORE_NAMESPACE();
namespace gatherops::simd::HWY_NAMESPACE {

constexpr Index kCacheLine = 64;

// Rows lie too far apart for the hardware prefetcher, which stops at each page.
constexpr Index kRowsAhead = 32;

/// More prefetches can be in flight to the L2 cache than to L1.
enum class Cache : std::uint8_t { kL2 = 2, kL1 = 3 };

template <Cache kInto = Cache::kL1>
HWY_INLINE void prefetch_bytes(const void* start, Index bytes) {
  for (Index offset = 0; offset < bytes; offset += kCacheLine) {
    __builtin_prefetch(static_cast<const std::byte*>(start) + offset, 0, static_cast<int>(kInto));
  }
}

template <class Byte>
HWY_INLINE void prefetch_row(const BasicRows<Byte>& rows, Index row = 0) {
  if (rows.column_bytes == nullptr)
    prefetch_bytes(rows.at(row, 0), rows.columns * size_of(rows.dtype));
}

template <class T>
HWY_INLINE void widen_row(const T* from, Index columns, float* to) {
  Index column = 0;
  for (; column + kLanes <= columns; column += kLanes) store(load(from + column), to + column);
  if (column < columns) store(load(from + column, columns - column), to + column);
}

template <class T>
HWY_INLINE void narrow_row(const float* from, Index columns, T* to) {
  Index column = 0;
  for (; column + kLanes <= columns; column += kLanes) store(load(from + column), to + column);
  if (column < columns) store(load(from + column), to + column, columns - column);
}

template <class T>
HWY_NOINLINE void widen_strided_row(const Rows& from, Index row, float* to) {
  for (Index first = 0; first < from.columns; first += kLanes) {
    std::array<T, kLanes> gathered{};
    for (Index i = 0; i < std::min(kLanes, from.columns - first); ++i) {
      hwy::CopyBytes<sizeof(T)>(from.at(row, first + i), &gathered[i]);
    }
    store(load(gathered.data()), to + first);
  }
}

template <class T>
HWY_NOINLINE void narrow_strided_row(const float* from, const MutableRows& to, Index row) {
  for (Index first = 0; first < to.columns; first += kLanes) {
    std::array<T, kLanes> narrowed{};
    store(load(from + first), narrowed.data());
    for (Index i = 0; i < std::min(kLanes, to.columns - first); ++i) {
      hwy::CopyBytes<sizeof(T)>(&narrowed[i], to.at(row, first + i));
    }
  }
}

/// Reads `count` rows, prefetching within the first `ahead`. Writes whole vectors: each row is
/// followed by zeros up to a multiple of kLanes, unless the next row covers them.
HWY_NOINLINE inline void widen_rows(const Rows& rows, Index count, Index ahead, float* to,
                                    Index to_stride) {
  with_cache_type(rows.dtype, [&]<class T>(T) HWY_ATTR {
    if (rows.column_bytes != nullptr) {
      for (Index row = 0; row < count; ++row) widen_strided_row<T>(rows, row, to + row * to_stride);
      return;
    }
    const Rows from = rows;  // A copy cannot alias `to`.
    for (Index row = 0; row < count; ++row) {
      const std::byte* source = from.data + row * from.row_bytes;
      if (row + kRowsAhead < ahead) {
        prefetch_bytes<Cache::kL2>(source + kRowsAhead * from.row_bytes, from.columns * sizeof(T));
      }
      widen_row(reinterpret_cast<const T*>(source), from.columns, to + row * to_stride);
    }
  });
}

/// Writes `count` rows, prefetching within the first `ahead`. Reads whole vectors.
HWY_NOINLINE inline void narrow_rows(const float* from, Index from_stride, const MutableRows& rows,
                                     Index count, Index ahead) {
  with_cache_type(rows.dtype, [&]<class T>(T) HWY_ATTR {
    if (rows.column_bytes != nullptr) {
      for (Index row = 0; row < count; ++row) {
        narrow_strided_row<T>(from + row * from_stride, rows, row);
      }
      return;
    }
    const MutableRows to = rows;  // A copy cannot alias what is written.
    for (Index row = 0; row < count; ++row) {
      std::byte* target = to.data + row * to.row_bytes;
      if (row + kRowsAhead < ahead) {
        prefetch_bytes<Cache::kL2>(target + kRowsAhead * to.row_bytes, to.columns * sizeof(T));
      }
      narrow_row(from + row * from_stride, to.columns, reinterpret_cast<T*>(target));
    }
  });
}

/// Adds rows 1 to `count` - 1 to row 0, as a tree, whose rounding error barely grows with `count`.
inline void add_up(float* rows, Index count, Index stride, Index floats) {
  for (Index gap = 1; gap < count; gap *= 2) {
    for (Index row = 0; row + gap < count; row += 2 * gap) {
      float* const to = rows + row * stride;
      for (Index i = 0; i < floats; i += kLanes) {
        store(hn::Add(load(to + i), load(to + gap * stride + i)), to + i);
      }
    }
  }
}

}  // namespace gatherops::simd::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
