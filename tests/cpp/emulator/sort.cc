// Host stand-ins for CUB.

#include "cuda/sort.h"

#include <algorithm>
#include <numeric>
#include <utility>
#include <vector>

namespace gatherops::cuda {

Keyed sort_by_key(Queue& queue, const Keyed& items, Index count, int bits) {
  std::vector<Index> order(count);
  std::iota(order.begin(), order.end(), 0);
  std::ranges::sort(order, {}, [&](Index i) {
    return std::pair(items.keys[i] & ((std::uint64_t{1} << bits) - 1), i);
  });
  const Keyed sorted{queue.scratch<Index>(count), queue.scratch<Index>(count)};
  for (Index i = 0; i < count; ++i) {
    sorted.keys[i] = items.keys[order[i]];
    sorted.values[i] = items.values[order[i]];
  }
  return sorted;
}

void exclusive_sum(Queue& /*queue*/, Index* numbers, Index count) {
  Index total = 0;
  for (Index i = 0; i < count; ++i) total += std::exchange(numbers[i], total);
}

}  // namespace gatherops::cuda
