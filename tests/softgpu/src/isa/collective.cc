// What the lanes of a warp do together.

#include <algorithm>

#include "isa/emitter.h"

namespace softgpu {
namespace {

enum Shuffle : u8 { kUp, kDown, kButterfly, kIndexed };
enum Vote : u8 { kAll, kAny, kUniform, kBallot };

/// A lane that reads one outside its mask gets poison.
void shuffle(Warp& warp, const Instruction& instruction, Mask lanes) {
  const u32* const values = warp.at(instruction.slots[1]);
  const u32* const amounts = warp.at(instruction.slots[2]);
  const u32* const controls = warp.at(instruction.slots[3]);
  const u32* const members = warp.at(instruction.slots[kMembersSlot]);
  if ((members[std::countr_zero(lanes)] & ~warp.alive) != 0)
    fail("a divergent shuffle, whose mask has lanes that have exited");
  Row result;
  Mask in_range = 0;
  for (int lane = 0; lane < kLanes; ++lane) {
    const int amount = amounts[lane] & 31;
    const int segment = controls[lane] >> 8 & 31;
    const int limit = (lane & segment) | (controls[lane] & 31 & ~segment);
    int source = instruction.mode == kUp          ? lane - amount
                 : instruction.mode == kDown      ? lane + amount
                 : instruction.mode == kButterfly ? lane ^ amount
                                                  : (lane & segment) | (amount & ~segment);
    const bool is_valid = instruction.mode == kUp ? source >= limit : source <= limit;
    if (!is_valid) source = lane;
    in_range |= Mask{is_valid} << lane;
    result.words[lane] = (lanes & members[lane]) >> source & 1 ? values[source] : ~0U;
  }
  write_row(warp.at(instruction.slots[0]), result.words, lanes);
  write_predicate(warp.at(instruction.slots[4]), in_range, lanes);
}

void vote(Warp& warp, const Instruction& instruction, Mask lanes) {
  const Mask votes = *warp.at(instruction.slots[1]);
  u32* const to = warp.at(instruction.slots[0]);
  for_each_lane(lanes, [&](int lane) {
    const Mask voters = lanes & warp.at(instruction.slots[kMembersSlot])[lane];
    const Mask ayes = votes & voters;
    if (instruction.mode == kBallot) {
      to[lane] = ayes;
      return;
    }
    const bool holds = instruction.mode == kAny
                           ? ayes != 0
                           : ayes == voters || (instruction.mode == kUniform && ayes == 0);
    write_predicate(to, holds ? kAllLanes : 0, 1U << lane);
  });
}

template <class T>
void match_any(Warp& warp, const Instruction& instruction, Mask lanes) {
  const u32* const values = warp.at(instruction.slots[1]);
  Row result{};
  for_each_lane(lanes, [&](int lane) {
    for_each_lane(lanes & warp.at(instruction.slots[kMembersSlot])[lane], [&](int other) {
      result.words[lane] |= Mask{get<T>(values, lane) == get<T>(values, other)} << other;
    });
  });
  write_row(warp.at(instruction.slots[0]), result.words, lanes);
}

template <class T>
void reduce(Warp& warp, const Instruction& instruction, Mask lanes) {
  const u32* const values = warp.at(instruction.slots[1]);
  Row result;
  for (Mask left = lanes; left != 0;) {
    const int first = std::countr_zero(left);
    const Mask members = lanes & warp.at(instruction.slots[kMembersSlot])[first];
    T total = values[first];
    for_each_lane(members & ~(1U << first), [&](int lane) {
      const T x = values[lane];
      const T outcomes[] = {total + x, std::min(total, x), std::max(total, x),
                            total & x, total | x,          total ^ x};
      total = outcomes[instruction.mode];
    });
    for_each_lane(members, [&](int lane) { result.words[lane] = total; });
    left &= ~members;
  }
  write_row(warp.at(instruction.slots[0]), result.words, lanes);
}

void active_mask(Warp& warp, const Instruction& instruction, Mask lanes) {
  for_each_lane(lanes, [&](int lane) { warp.at(instruction.slots[0])[lane] = lanes; });
}

/// The mask is the last operand.
void emit_collective(Emitter& e, Handler run, std::initializer_list<Slot> slots, int mode) {
  if (mode < 0 || !e.take("sync")) fail("not modelled: this form of ", e.opcode());
  const Slot members = e.in(e.operand_count() - 1, kU32);
  Instruction& instruction = e.emit(run, slots, Flow::kMembers);
  instruction.slots[kMembersSlot] = members;
  instruction.mode = mode;
}

}  // namespace

bool decode_collective(Emitter& e) {
  if (e.opcode() == "shfl") {
    const Type type = e.take_type();
    const std::vector<Operand> results = e.items(0);
    emit_collective(e, shuffle,
                    {e.out(results[0]), e.in(1, type), e.in(2, type), e.in(3, type),
                     results.size() > 1 ? e.out(results[1]) : e.scratch()},
                    e.take_one({"up", "down", "bfly", "idx"}));
  } else if (e.opcode() == "vote") {
    e.take_type();
    emit_collective(e, vote, {e.out(), e.in(1, kPred)},
                    e.take_one({"all", "any", "uni", "ballot"}));
  } else if (e.opcode() == "match") {
    const Type type = e.take_type();
    emit_collective(e, type.is_wide() ? match_any<u64> : match_any<u32>, {e.out(), e.in(1, type)},
                    e.take_one({"any"}));
  } else if (e.opcode() == "redux") {
    const Type type = e.take_type();
    if (type.is_float()) fail("not modelled: redux of floats");
    emit_collective(e, type.is_signed() ? reduce<i32> : reduce<u32>, {e.out(), e.in(1, type)},
                    e.take_one({"add", "min", "max", "and", "or", "xor"}));
  } else if (e.opcode() == "activemask") {
    e.take_type();
    e.emit(active_mask, {e.out()});
  } else {
    return false;
  }
  return true;
}

}  // namespace softgpu
