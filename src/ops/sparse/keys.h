#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <limits>
#include <span>

#include "core/arithmetic.h"

namespace gatherops::sparse {

using Key = std::int64_t;
constexpr int kMaxColumns = 8;
/// The sum or difference of two keys cannot overflow.
constexpr int kMaxKeyBits = 62;

/// The lowest and highest value seen in one column.
struct Extent {
  Index low = std::numeric_limits<Index>::max();
  Index high = std::numeric_limits<Index>::min();

  [[nodiscard]] constexpr bool empty() const { return low > high; }

  constexpr void include(const Extent& other) {
    low = std::min(low, other.low);
    high = std::max(high, other.high);
  }
};

using Box = std::array<Extent, kMaxColumns>;

/// Packs coordinates into keys that sort as the coordinates do. Each column gets the bits that its
/// extent needs, so the cost of a sort depends on the data and not on the grid.
class KeyLayout {
 public:
  KeyLayout() = default;
  constexpr explicit KeyLayout(std::span<const Extent> box) {
    for (Index column = std::ssize(box) - 1; column >= 0; --column) {
      const auto [low, high] = box[column];
      int width = 0;  // No std::bit_width, which device code lacks.
      while ((high - low) >> width != 0) ++width;
      fields_[column] = {.low = low, .shift = bits_, .width = width};
      bits_ += width;
    }
  }

  /// The members after these two need the keys to fit.
  [[nodiscard]] constexpr bool fits() const { return bits_ <= kMaxKeyBits; }
  [[nodiscard]] constexpr int bits() const { return bits_; }
  /// What `distance` along a column adds to a key.
  [[nodiscard]] constexpr Key step(int column, Index distance) const {
    return distance * (Key{1} << fields_[column].shift);
  }
  /// A key is the sum of its columns' parts.
  [[nodiscard]] constexpr Key part(int column, Index coordinate) const {
    return step(column, coordinate - fields_[column].low);
  }
  [[nodiscard]] constexpr Index coordinate(Key key, int column) const {
    const auto [low, shift, width] = fields_[column];
    return ((key >> shift) & ((Key{1} << width) - 1)) + low;
  }

 private:
  struct Field {
    Index low;
    int shift;
    int width;
  };

  std::array<Field, kMaxColumns> fields_{};
  int bits_ = 0;
};

struct KeyedRow {
  Key key;
  Index row;
};

}  // namespace gatherops::sparse
