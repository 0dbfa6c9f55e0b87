#pragma once

// The slots of a cache write, which its kernels check as they read them.

#include <bit>

#include "cuda/queue.h"
#include "cuda/views.h"
#include "ops/attention/call.h"

namespace gatherops::attend {

using namespace cuda;  // NOLINT(google-build-using-namespace)

class Slots {
 public:
  Slots(Queue& queue, const CacheWriteCall& call)
      : slots_(call.slots),
        capacity_(call.caches[0].shape()[0] * call.caches[0].shape()[1]),
        alarm_(queue.alarm()) {
    const Index tokens = call.slots.shape()[0];
    if (tokens <= kMaxCompared) return;
    bits_ = std::bit_width(2 * static_cast<Key>(tokens));
    seen_ = queue.zeros<Key>(Index{1} << bits_);
  }

  /// Negative if the token is not to be written. Each of its `threads` threads calls this once.
  [[nodiscard]] GATHEROPS_DEVICE Index of(Index token, Index thread, Index threads) const {
    const Index slot = slots_.index(token);
    if (slot >= capacity_) alarm_.raise(Rule::kSlotInCache);
    if (slot < 0 || slot >= capacity_) return -1;
    if (seen_ == nullptr) {
      for (Index earlier = thread; earlier < token; earlier += threads) {
        if (slots_.index(earlier) == slot) alarm_.raise(Rule::kSlotOnce);
      }
    } else if (thread == 0 && !insert(slot + 1)) {
      alarm_.raise(Rule::kSlotOnce);
    }
    return slot;
  }

  /// The same, with no check for repeats and no alarm.
  [[nodiscard]] GATHEROPS_DEVICE Index in_cache(Index token) const {
    const Index slot = slots_.index(token);
    return slot < capacity_ ? slot : -1;
  }

  [[nodiscard]] GATHEROPS_DEVICE const Alarm& alarm() const { return alarm_; }

 private:
  using Key = unsigned long long;  // It is the type that atomics take.

  /// Up to here, comparing all pairs of tokens spares a decode step the hash set's memset.
  static constexpr Index kMaxCompared = 1024;

  /// Whether the key is new.
  [[nodiscard]] GATHEROPS_DEVICE bool insert(Key key) const {
    const Key mask = (Key{1} << bits_) - 1;
    for (Key index = key * 0x9E3779B97F4A7C15ULL >> (64 - bits_);; index = (index + 1) & mask) {
      const Key other = atomic_swap_if(seen_ + index, Key{0}, key);
      if (other == 0 || other == key) return other == 0;
    }
  }

  View<1> slots_;
  Index capacity_;
  Alarm alarm_;
  Key* seen_ = nullptr;
  int bits_ = 0;
};

}  // namespace gatherops::attend
