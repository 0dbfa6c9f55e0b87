#pragma once

// A scan and a counting sort among the threads of one block.

#include <algorithm>

#include "cuda/numbers.h"

namespace gatherops::cuda {

/// The sum of `own` over earlier threads. It has a barrier. `totals` holds an int for each warp.
GATHEROPS_DEVICE int sum_before(int own, int* totals) {
  const int lane = thread_index() % unsigned{kWarp};
  const int warp = thread_index() / unsigned{kWarp};
  const int earlier = sum_of_earlier_lanes(own);
  if (lane == kWarp - 1) totals[warp] = earlier + own;
  sync_block();
  return earlier + sum_of_warp(lane < warp ? totals[lane] : 0);
}

/// Sorts fewer than 2^15 items, in an order that depends on their keys alone.
class BlockSort {
 public:
  static constexpr int kThreads = 256;

  /// Of shared memory, for keys below `keys`.
  static Index bytes(Index keys) { return (keys + 1) * sizeof(Counts) + kWarps * sizeof(int); }

  GATHEROPS_DEVICE BlockSort(void* shared, int keys)
      : totals_(static_cast<int*>(shared)),
        counts_(reinterpret_cast<Counts*>(totals_ + kWarps)),
        keys_(keys) {}

  /// Needs a barrier before `place`.
  GATHEROPS_DEVICE void clear() const {
    GATHEROPS_NO_UNROLL
    for (int key = thread_index(); key <= keys_; key += kThreads) counts_[key] = {};
  }

  /// Replaces each key of kBits by its place, and leaves -1 alone. A thread's key i is number
  /// i * kThreads + thread_index(), and those from `used` on must be -1.
  template <int kBits, std::size_t kItems>
  GATHEROPS_DEVICE void place(std::array<int, kItems>& keys, int used) const {
    const unsigned lane = thread_index() % unsigned{kWarp};
    auto* const own = reinterpret_cast<std::uint16_t*>(counts_) + thread_index() / unsigned{kWarp};
    GATHEROPS_UNROLL
    for (int i = 0; i < int{kItems}; ++i) {
      if (i * kThreads >= used) break;
      unsigned peers = ballot(keys[i] >= 0);
      GATHEROPS_UNROLL
      for (int bit = 0; bit < kBits; ++bit) peers &= lanes_alike(keys[i], bit);
      const int at = keys[i] * kWarps;
      const int rank = (keys[i] >= 0 ? own[at] : 0) + count_bits(peers & ((1U << lane) - 1));
      sync_warp();
      if (keys[i] >= 0 && peers >> lane == 1) own[at] = rank + 1;
      sync_warp();
      keys[i] |= rank << 16;
    }
    sync_block();
    counts_to_starts();
    sync_block();
    GATHEROPS_UNROLL
    for (int& key : keys) {
      const int at = (key & 0xFFFF) * kWarps;
      if (key >= 0) key = own[at] + (key >> 16);
    }
  }

  /// After `place`. One past the last key gives the number of items.
  [[nodiscard]] GATHEROPS_DEVICE int start(int key) const {
    return *reinterpret_cast<const std::uint16_t*>(counts_ + key);
  }

 private:
  static constexpr int kWarps = kThreads / kWarp;

  /// 16 bits for each warp.
  struct [[gnu::may_alias]] alignas(16) Counts {
    std::uint64_t low;
    std::uint64_t high;
  };

  GATHEROPS_DEVICE void counts_to_starts() const {
    // Times this, four 16-bit counts become their running sums.
    constexpr std::uint64_t kOnes = 0x0001000100010001;
    const int each = keys_ / kThreads + 1;
    const int first = thread_index() * each;
    const int end = std::min(first + each, keys_ + 1);
    int sum = 0;
    GATHEROPS_NO_UNROLL
    for (int key = first; key < end; ++key) {
      const Counts counts = counts_[key];
      sum += (counts.low + counts.high) * kOnes >> 48;
    }
    sum = sum_before(sum, totals_);
    GATHEROPS_NO_UNROLL
    for (int key = first; key < end; ++key) {
      const Counts counts = counts_[key];
      const std::uint64_t low = (counts.low + sum) * kOnes;
      const std::uint64_t high = (counts.high + (low >> 48)) * kOnes;
      counts_[key] = {low - counts.low, high - counts.high};
      sum = high >> 48;
    }
  }

  int* totals_;
  Counts* counts_;
  int keys_;
};

}  // namespace gatherops::cuda
