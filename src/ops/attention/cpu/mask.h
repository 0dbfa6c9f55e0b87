#pragma once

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

/// Writes what to add to each key's score: -inf masks it.
void read_bias(const Rows& mask_row, Range keys, float* bias);

}  // namespace gatherops::attend
