#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <span>

#include "core/dtype.h"
#include "core/rows.h"

namespace gatherops::deform {

/// Prefetches the rows of later queries. One head's rows lie too far apart for the hardware
/// prefetcher, and a burst of prefetches stalls, so the arithmetic asks for one query at a time.
class Lookahead {
 public:
  static constexpr Index kQueriesAhead = 16;

  /// One cache line of each query's row in some tensor. A prefetch may lie past the tensor's end.
  struct Line {
    std::uintptr_t first;
    Index row_bytes;

    [[gnu::always_inline]] void prefetch(Index query) const {
      // NOLINTNEXTLINE(performance-no-int-to-ptr)
      __builtin_prefetch(reinterpret_cast<const void*>(first + query * row_bytes), 0, 2);
    }
  };

  /// `rows` starts at query 0. The hardware follows a long row by itself.
  template <class Byte>
  void add(const BasicRows<Byte>& rows) {
    if (rows.column_bytes != nullptr) return;
    const Index bytes = std::min(rows.columns * size_of(rows.dtype), kMostRowLines * kLine);
    for (Index at = 0; at < bytes; at += kLine)
      lines_[count_++] = {reinterpret_cast<std::uintptr_t>(rows.data) + at, rows.row_bytes};
  }

  void aim_at(Range queries) { queries_ = queries; }

  /// Prefetches for the next query that it is aimed at, if one is left.
  [[gnu::always_inline]] void step() {
    if (queries_.empty()) return;
    const Index query = queries_.begin++;
    for (const Line& line : std::span(lines_.data(), count_)) line.prefetch(query);
  }

  void finish() {
    while (!queries_.empty()) step();
  }

  /// For loops that each visit all the queries aimed at, and share the lines out among them.
  struct Share {
    std::span<const Line> lines;
    Index first_query;
  };

  /// Taking the last share stands for all the steps.
  Share share(Index part, Index parts) {
    const Index begin = part * count_ / parts;
    const Share own{std::span(lines_).subspan(begin, (part + 1) * count_ / parts - begin),
                    queries_.begin};
    if (part + 1 == parts) queries_.begin = queries_.end;
    return own;
  }

 private:
  static constexpr Index kLine = 64;
  static constexpr Index kMostRowLines = 8;
  static constexpr Index kMostTensors = 6;

  std::array<Line, kMostTensors * kMostRowLines> lines_;
  Index count_ = 0;
  Range queries_{.begin = 0, .end = 0};
};

}  // namespace gatherops::deform
