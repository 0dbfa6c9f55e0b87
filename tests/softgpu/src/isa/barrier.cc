// Named barriers and mbarriers.

#include "isa/barrier.h"

#include "isa/access.h"

namespace softgpu {
namespace {

enum Action : u8 { kSync, kArrive, kCount, kAllTrue, kAnyTrue };

void open_if_complete(Block& block, u32 id) {
  NamedBarrier& barrier = block.barriers[id];
  const u32 expected = barrier.expected != 0 ? barrier.expected : block.live_warps * kLanes;
  if (barrier.arrived == 0 || barrier.arrived < expected) return;
  // Cards let it pass, but CUDA C++ leaves it undefined.
  if (barrier.expected == 0 && barrier.voters < block.launch->threads())
    fail("a barrier that some of the block's threads never reach");
  if (block.watcher != nullptr) block.watcher->open(block, id);
  for (Warp* const warp : barrier.sleepers) {
    const Instruction& instruction = *std::exchange(warp->barrier, nullptr);
    if (block.watcher != nullptr) block.watcher->pass(*warp, id);
    u32* const to = warp->at(instruction.slots[0]);
    if (instruction.mode == kCount) std::fill_n(to, kLanes, barrier.votes);
    if (instruction.mode == kAllTrue) *to = barrier.votes == barrier.voters ? kAllLanes : 0;
    if (instruction.mode == kAnyTrue) *to = barrier.votes != 0 ? kAllLanes : 0;
  }
  barrier.sleepers.clear();
  barrier.arrived = barrier.votes = barrier.voters = 0;
}

/// The slots are a result, the barrier, the number of threads, and a vote.
void come_to_barrier(Warp& warp, const Instruction& instruction, Mask lanes) {
  Block& block = *warp.block;
  const int first = std::countr_zero(lanes);
  const u32 id = warp.at(instruction.slots[1])[first];
  const u32 threads = warp.at(instruction.slots[2])[first];
  if (id >= block.barriers.size() || threads % kLanes != 0)
    fail("barrier ", id, " for ", threads, " threads");
  NamedBarrier& barrier = block.barriers[id];
  if (barrier.arrived != 0 && barrier.expected != threads)
    fail("warps give barrier ", id, " both ", barrier.expected, " and ", threads, " threads");
  barrier.expected = threads;
  barrier.arrived += kLanes;
  barrier.voters += std::popcount(lanes);
  barrier.votes += std::popcount(lanes & *warp.at(instruction.slots[3]));
  ++block.events;
  if (block.watcher != nullptr) block.watcher->arrive(warp, id);
  if (instruction.mode != kArrive) {
    warp.barrier = &instruction;
    warp.yields = true;
    barrier.sleepers.push_back(&warp);
  }
  open_if_complete(block, id);
}

void decode_named(Emitter& e) {
  e.ignore({"cta", "aligned"});
  if (e.take("warp") && e.take("sync")) {
    const Slot members = e.in(0, kU32);
    e.emit(sync_warp, {}, Flow::kMembers).slots[kMembersSlot] = members;
    return;
  }
  const bool reduces = e.take("red");
  const int action = e.take_one({"sync", "arrive", "popc", "and", "or"});
  if (action < 0) fail("not modelled: this barrier");
  if (reduces) e.take_type();
  const bool has_count = e.operand_count() == (reduces ? 4 : 2);
  e.emit(come_to_barrier,
         {reduces ? e.out() : e.scratch(), e.in(reduces, kU32),
          has_count ? e.in(reduces + 1, kU32) : e.constant(0),
          reduces ? e.in(e.operand_count() - 1, kPred) : kAlways},
         Flow::kWholeWarp)
      .mode = action;
}

// The slots of these are a result, the address, and a count, parity or state.

void initialise(Warp& warp, const Instruction& instruction, Mask lanes) {
  for_each_lane(lanes, [&](int lane) {
    const u32 address = warp.at(instruction.slots[1])[lane];
    const i32 count = warp.at(instruction.slots[2])[lane];
    if (count < 1 || count >= 1 << 20) fail_at(lane, "an mbarrier for ", count, " arrivals");
    std::memset(locate_shared(*warp.block, address, 8, lane), 0xBA, 8);
    show_shared(warp, Use::kWrite, address, 8, lane, instruction.statement);
    warp.block->memory_barriers[address] = {count, count, 0};
  });
}

void arrive(Warp& warp, const Instruction& instruction, Mask lanes) {
  for_each_lane(lanes, [&](int lane) {
    const u32 address = warp.at(instruction.slots[1])[lane];
    const u64 phase = memory_barrier_at(*warp.block, address).phase;
    arrive_at_memory_barrier(warp, address, warp.at(instruction.slots[2])[lane]);
    put(warp.at(instruction.slots[0]), lane, phase);
  });
}

void look(Warp& warp, const Instruction& instruction, Mask lanes) {
  Mask passed = 0;
  for_each_lane(lanes, [&](int lane) {
    const u32 address = warp.at(instruction.slots[1])[lane];
    const u32 phase = memory_barrier_at(*warp.block, address).phase;
    if (((phase ^ warp.at(instruction.slots[2])[lane]) & 1) == 0) return;
    if (passed == 0 && warp.block->watcher != nullptr) warp.block->watcher->pass(warp, address);
    passed |= 1U << lane;
  });
  write_predicate(warp.at(instruction.slots[0]), passed, lanes);
  warp.yields = warp.is_starving = passed != lanes;
}

void decode_memory_barrier(Emitter& e) {
  take_space(e);
  take_ordering(e);
  e.ignore({"b64", "parity"});
  switch (e.take_one({"init", "arrive", "try_wait", "test_wait"})) {
    case 0:
      e.emit(initialise, {0, shared_address(e, 0), e.in(1, kU32)});
      break;
    case 1:
      e.emit(arrive, {e.out(), shared_address(e, 1),
                      e.operand_count() > 2 ? e.in(2, kU32) : e.constant(1)});
      break;
    case 2:
    case 3:
      e.emit(look, {e.out(), shared_address(e, 1), e.in(2, kU32)}, Flow::kMayYield);
      break;
    default:
      fail("not modelled: this use of an mbarrier");
  }
}

}  // namespace

MemoryBarrier& memory_barrier_at(Block& block, u32 address) {
  const auto found = block.memory_barriers.find(address);
  if (found == block.memory_barriers.end()) fail("an mbarrier that was not initialised");
  if (*reinterpret_cast<const u64*>(&block.shared[address]) != 0xBABA'BABA'BABA'BABA)
    fail("an mbarrier that was written over");
  return found->second;
}

void arrive_at_memory_barrier(Warp& warp, u32 address, int count) {
  Block& block = *warp.block;
  MemoryBarrier& barrier = memory_barrier_at(block, address);
  ++block.events;
  if (block.watcher != nullptr) block.watcher->arrive(warp, address);
  barrier.pending -= count;
  if (barrier.pending < 0) fail("too many arrivals at an mbarrier");
  if (barrier.pending > 0) return;
  barrier.pending = barrier.expected;
  ++barrier.phase;
  if (block.watcher != nullptr) block.watcher->open(block, address);
}

void open_barriers_after_exit(Block& block) {
  for (u32 id = 0; id < block.barriers.size(); ++id) open_if_complete(block, id);
}

void sync_warp(Warp& warp, const Instruction&, Mask) {
  if (warp.block->watcher != nullptr) warp.block->watcher->sync_warp(warp);
}

bool decode_barrier(Emitter& e) {
  if (e.opcode() == "bar" || e.opcode() == "barrier") return decode_named(e), true;
  if (e.opcode() == "mbarrier") return decode_memory_barrier(e), true;
  return false;
}

}  // namespace softgpu
