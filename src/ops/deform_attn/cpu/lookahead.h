#pragma once

#include <array>
#include <cstddef>

#include "core/dtype.h"
#include "core/rows.h"

namespace gatherops::deform {

/// Prefetches the rows of later queries. One head's rows lie too far apart for the hardware
/// prefetcher, and a burst of prefetches stalls, so the arithmetic asks for one query at a time.
class Lookahead {
 public:
  static constexpr Index kQueriesAhead = 16;

  /// `rows` starts at query 0.
  template <class Byte>
  void add(const BasicRows<Byte>& rows) {
    if (rows.column_bytes != nullptr || rows.columns == 0) return;
    streams_[count_++] = {rows.data, rows.row_bytes, rows.columns * size_of(rows.dtype)};
  }

  void aim_at(Range queries) { queries_ = queries; }

  /// Prefetches for the next query that it is aimed at, if one is left.
  [[gnu::always_inline]] void step() {
    if (queries_.empty()) return;
    const Index query = queries_.begin++;
    for (std::size_t i = 0; i < count_; ++i) {
      const Stream& stream = streams_[i];
      const std::byte* const row = stream.first + query * stream.row_bytes;
      for (Index at = 0; at < stream.bytes; at += kLine) __builtin_prefetch(row + at, 0, 2);
    }
  }

  void finish() {
    while (!queries_.empty()) step();
  }

 private:
  static constexpr Index kLine = 64;

  struct Stream {
    const std::byte* first;
    Index row_bytes;
    Index bytes;
  };

  std::array<Stream, 6> streams_{};
  std::size_t count_ = 0;
  Range queries_{.begin = 0, .end = 0};
};

}  // namespace gatherops::deform
