#pragma once

#include <array>
#include <cstdint>

#include "core/rows.h"

namespace gatherops::attend {

/// What a mask does to some scores.
struct MaskEffect {
  bool keeps_some = false;    ///< If not, they need not be computed.
  bool changes_some = false;  ///< If not, the mask need not be applied.

  void operator|=(const MaskEffect& other) {
    keeps_some |= other.keeps_some;
    changes_some |= other.changes_some;
  }
};

MaskEffect effect_of(const Rows& mask_row, Range keys);

/// What a mask does to each of a span of keys, over some rows. Reading a long piece of each row at
/// once is many times faster than reading it tile by tile.
class MaskSurvey {
 public:
  static constexpr Index kMostKeys = 1536;

  explicit MaskSurvey(Range keys);

  /// Returns false if more rows would change nothing.
  bool add(const Rows& mask_row);

  struct Finding {
    Range kept;  ///< From the first key that some row keeps to the last.
    bool changes_some;
  };

  [[nodiscard]] Finding within(Range keys) const;

 private:
  Range keys_;
  bool is_first_row_ = true;
  std::array<std::uint8_t, kMostKeys> kept_;
  std::array<std::uint8_t, kMostKeys> changed_;
};

/// Writes what to add to each key's score: -inf masks it.
void read_bias(const Rows& mask_row, Range keys, float* bias);

}  // namespace gatherops::attend
