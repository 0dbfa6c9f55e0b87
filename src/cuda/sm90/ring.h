#pragma once

// Warpgroup 0 of a block is its producer, which fills slots of shared memory. Each of the others is
// a consumer, which reads every slot.

#include "cuda/shared_tile.h"
#include "cuda/sm90/intrinsics.h"

namespace gatherops::cuda::sm90 {

constexpr int kGroupWarps = 4;
constexpr int kGroupThreads = kGroupWarps * kWarp;

/// Tells the compiler that a warp agrees on a value, which keeps descriptors in uniform registers.
GATHEROPS_DEVICE int uniform(int value) { return cuda::shuffle(value, 0); }

/// Hands slots from the producer to the consumers, and back. One lane arrives for each warp.
template <int kSlots>
struct Ring {
  GATHEROPS_DEVICE void init(int consumers) {
    for (int i = 0; i < kSlots; ++i) {
      init_barrier(full[i], kGroupWarps);
      init_barrier(empty[i], kGroupWarps * consumers);
    }
  }

  /// The slot is full once the copies that the producer has started have landed.
  GATHEROPS_DEVICE void publish(int slot) {
    hold_for_copies(full[slot]);
    sync_warp();
    if (lane_index() == 0) arrive(full[slot]);
  }

  GATHEROPS_DEVICE void release(int slot) {
    if (lane_index() == 0) arrive(empty[slot]);
  }

  std::array<Barrier, kSlots> full;
  std::array<Barrier, kSlots> empty;
};

/// A thread's place in a ring.
template <int kSlots>
class Cursor {
 public:
  /// Both return the next slot.
  GATHEROPS_DEVICE int wait_empty(Ring<kSlots>& ring) { return next(ring.empty, parity_ ^ 1); }
  GATHEROPS_DEVICE int wait_full(Ring<kSlots>& ring) { return next(ring.full, parity_); }

  /// A thread must outlive its copies, and consumers release a slot only after they have landed.
  GATHEROPS_DEVICE void drain(Ring<kSlots>& ring) {
    for (int i = 0; i < kSlots; ++i) wait_empty(ring);
  }

  /// Of the next slot, counted over two laps.
  [[nodiscard]] GATHEROPS_DEVICE int turn() const { return parity_ * kSlots + slot_; }

 private:
  GATHEROPS_DEVICE int next(std::array<Barrier, kSlots>& barriers, int parity) {
    const int taken = slot_;
    wait(barriers[taken], parity);
    if (++slot_ == kSlots) {
      slot_ = 0;
      parity_ ^= 1;
    }
    return taken;
  }

  int slot_ = 0;
  int parity_ = 0;
};

}  // namespace gatherops::cuda::sm90
