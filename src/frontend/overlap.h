#pragma once

#include "gatherops/tensor.h"

// Whether strided views share memory. The exact question is NP-hard, so the search has a budget and
// true means proved. Views must have passed Checker::sound_view, which rules out overflow.

namespace gatherops {

/// Two elements of the view lie at one address.
bool provably_overlaps_itself(const TensorView& view);

/// Some byte belongs to both views. Interleaved slices of one buffer do not overlap.
bool provably_overlap(const TensorView& a, const TensorView& b);

}  // namespace gatherops
