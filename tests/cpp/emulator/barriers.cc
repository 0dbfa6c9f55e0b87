// Named barriers and mbarriers. A copy that an mbarrier holds for lands when its phase ends.

#include <map>

#include "cuda/sm90/intrinsics.h"

namespace gatherops {
namespace {

struct NamedBarrier {
  std::uint16_t phase = 0;
  int arrived = 0;
};

struct BlockBarriers {
  int block = 0;
  std::array<NamedBarrier, 16> named{};
  std::map<const cuda::sm90::Barrier*, std::vector<emulator::Copy>> held;
};

BlockBarriers& barriers() {
  static BlockBarriers state;
  const int block = emulator::position().blocks_run;
  if (state.block != block) state = {.block = block, .held = {}};
  return state;
}

std::vector<emulator::Copy>& copies_held_by(const cuda::sm90::Barrier& barrier) {
  const auto found = barriers().held.find(&barrier);
  if (found == barriers().held.end()) emulator::fail("an mbarrier that was never initialised");
  return found->second;
}

}  // namespace

void emulator::arrive_at_named_barrier(int id, int threads, bool waits) {
  if (id < 1 || id > 15 || threads % kLanes != 0) fail("an illegal named barrier");
  NamedBarrier& barrier = barriers().named[id];
  const int parity = barrier.phase % 2;
  if (++barrier.arrived == threads) {
    barrier.arrived = 0;
    ++barrier.phase;
  }
  if (waits) wait_for_phase(barrier.phase, parity);
}

void cuda::sm90::init_barrier(Barrier& barrier, int arrivals) {
  const auto count = static_cast<std::uint16_t>(arrivals);
  barrier = {.phase = 0, .arrivals = count, .missing = count};
  barriers().held[&barrier] = {};
}

void cuda::sm90::arrive(Barrier& barrier) {
  std::vector<emulator::Copy>& copies = copies_held_by(barrier);
  if (--barrier.missing > 0) return;
  for (const emulator::Copy& copy : copies) copy.land();
  copies.clear();
  barrier.missing = barrier.arrivals;
  ++barrier.phase;
}

void cuda::sm90::hold_for_copies(Barrier& barrier) {
  std::ranges::copy(emulator::take_copies(), std::back_inserter(copies_held_by(barrier)));
}

}  // namespace gatherops
