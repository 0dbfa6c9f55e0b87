#pragma once

#include <algorithm>
#include <cstdint>
#include <limits>
#include <optional>

namespace gatherops {

/// Sizes, strides and offsets are 64-bit throughout.
using Index = std::int64_t;

/// A row's number, in the tables that hold one for each voxel, box or point.
using Row = std::int32_t;
constexpr Index kMaxRows = std::numeric_limits<Row>::max();

/// From `begin` up to, but not including, `end`.
struct Range {
  Index begin;
  Index end;

  [[nodiscard]] constexpr Index size() const { return end - begin; }
  [[nodiscard]] bool empty() const { return end <= begin; }
};

constexpr Range intersect(Range a, Range b) {
  const Index begin = std::max(a.begin, b.begin);
  return {.begin = begin, .end = std::max(begin, std::min(a.end, b.end))};
}

/// Part `index` of 0 to `total`, cut into parts of `size`. Empty past the last.
constexpr Range nth_range(Index index, Index size, Index total) {
  return {.begin = std::min(index * size, total), .end = std::min((index + 1) * size, total)};
}

/// A range cut into parts of `size`, to loop over. The last may be shorter.
class Parts {
 public:
  constexpr Parts(Range whole, Index size) : rest_(whole), size_(size) {}

  [[nodiscard]] constexpr Parts begin() const { return *this; }
  [[nodiscard]] constexpr Index end() const { return rest_.end; }
  constexpr bool operator!=(Index end) const { return rest_.begin < end; }
  constexpr void operator++() { rest_.begin += size_; }
  constexpr Range operator*() const {
    return {.begin = rest_.begin, .end = std::min(rest_.begin + size_, rest_.end)};
  }

 private:
  Range rest_;
  Index size_;
};

/// For a >= 0 and b > 0.
constexpr Index ceil_div(Index a, Index b) { return a / b + (a % b > 0 ? 1 : 0); }
constexpr Index round_up(Index a, Index multiple) { return ceil_div(a, multiple) * multiple; }

/// For size >= 0. One comparison tests both bounds, as a negative index has wrapped around.
constexpr bool is_below(unsigned index, int size) {
  const auto bound = static_cast<unsigned>(size);
  return index < bound;
}

/// a * b + c, or nothing if that overflows.
inline std::optional<Index> checked_mul_add(Index a, Index b, Index c = 0) {
  Index result = 0;
  if (__builtin_mul_overflow(a, b, &result) || __builtin_add_overflow(result, c, &result)) {
    return std::nullopt;
  }
  return result;
}

}  // namespace gatherops
