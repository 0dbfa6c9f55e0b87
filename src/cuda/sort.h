#pragma once

#include "cuda/queue.h"

// Sorts and scans of device memory. CUB does them.

namespace gatherops::cuda {

struct Keyed {
  Index* keys;
  Index* values;
};

/// A stable sort by keys from 0 to 2^bits - 1, into new scratch.
Keyed sort_by_key(Queue& queue, const Keyed& items, Index count, int bits);

/// Replaces each number by the sum of those before it.
void exclusive_sum(Queue& queue, Index* numbers, Index count);

}  // namespace gatherops::cuda
