#include <cub/device/device_radix_sort.cuh>
#include <cub/device/device_scan.cuh>

#include "cuda/sort.h"
#include "cuda/status.h"

namespace gatherops::cuda {
namespace {

/// CUB's first call only tells how much scratch the second needs.
template <class Call>
void run_cub(Queue& queue, const Call& call) {
  const auto stream = static_cast<cudaStream_t>(queue.context().stream);
  std::size_t bytes = 0;
  check(call(nullptr, bytes, stream), "planning a sort or scan");
  check(call(queue.scratch<std::byte>(bytes + 1), bytes, stream), "launching a sort or scan");
}

}  // namespace

Keyed sort_by_key(Queue& queue, const Keyed& items, Index count, int bits) {
  const Keyed sorted{queue.scratch<Index>(count), queue.scratch<Index>(count)};
  if (count == 0) return sorted;
  run_cub(queue, [&](void* memory, std::size_t& bytes, cudaStream_t stream) {
    return cub::DeviceRadixSort::SortPairs(memory, bytes, items.keys, sorted.keys, items.values,
                                           sorted.values, count, 0, std::max(bits, 1), stream);
  });
  return sorted;
}

void exclusive_sum(Queue& queue, Index* numbers, Index count) {
  run_cub(queue, [&](void* memory, std::size_t& bytes, cudaStream_t stream) {
    return cub::DeviceScan::ExclusiveSum(memory, bytes, numbers, numbers, count, stream);
  });
}

}  // namespace gatherops::cuda
