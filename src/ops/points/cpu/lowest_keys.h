#pragma once

#include <algorithm>

#include "core/arithmetic.h"

namespace gatherops::points {

/// Keeps the lowest of the keys that it is offered: in order if it has room for few, or else as a
/// heap. Keys must differ, and lie below kNoKey.
template <class Key>
class LowestKeys {
 public:
  static constexpr Key kNoKey = ~Key{0};

  /// `memory` has room for `capacity` + 1 keys, and the capacity is positive.
  LowestKeys(Key* memory, Index capacity) : keys_(memory + 1), capacity_(capacity) {
    memory[0] = 0;  // It ends every insertion.
  }

  /// Only a key below this is worth offering.
  [[nodiscard]] Key bound() const { return bound_; }

  [[nodiscard]] bool is_full() const { return count_ == capacity_; }

  void offer(Key key) {
    if (key >= bound_) return;
    if (capacity_ > kMaxInOrder) return push(key);
    if (count_ < capacity_) ++count_;
    Key* place = keys_ + count_ - 1;
    for (; place[-1] > key; --place) place[0] = place[-1];
    *place = key;
    if (count_ == capacity_) bound_ = keys_[count_ - 1];
  }

  /// Returns how many keys there are, which are then in order.
  Index finish() {
    if (capacity_ > kMaxInOrder) std::sort(keys_, keys_ + count_);
    return count_;
  }

  Key operator[](Index i) const { return keys_[i]; }

 private:
  static constexpr Index kMaxInOrder = 128;

  [[gnu::noinline]] void push(Key key) {
    if (count_ == capacity_) std::pop_heap(keys_, keys_ + count_--);
    keys_[count_++] = key;
    std::push_heap(keys_, keys_ + count_);
    if (count_ == capacity_) bound_ = keys_[0];
  }

  Key* keys_;
  Index capacity_;
  Index count_ = 0;
  Key bound_ = kNoKey;
};

}  // namespace gatherops::points
