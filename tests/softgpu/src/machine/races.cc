// Finds accesses to one byte, by two threads, that nothing orders. Each warp has a vector clock
// over its block's warps, which barriers join. Blocks of one launch are never ordered.

#include <algorithm>
#include <cstdio>
#include <set>

#include "machine/watcher.h"

namespace softgpu {
namespace {

using Clock = std::array<u32, 32>;

void join(Clock& to, const Clock& from) {
  for (std::size_t i = 0; i < to.size(); ++i) to[i] = std::max(to[i], from[i]);
}

struct Mark {
  u32 block;
  u32 epoch;
  u32 statement;
  u8 warp;
  u8 lane;
  u8 bytes;  ///< A bit for each byte of the word; 0 for no mark.
  Use use;
};

/// Of one word: its last write, and the last reads of two threads.
struct History {
  Mark write;
  std::array<Mark, 2> reads;
};

struct BlockState {
  std::array<Clock, 32> clocks;
  std::array<Clock, 32> fenced;  ///< What lay before a fence.proxy.async that the warp follows.
  std::map<u32, std::array<Clock, 2>> arriving;
  std::map<u32, std::array<Clock, 2>> opened;
  std::vector<History> shared;
};

class RaceFinder final : public Watcher {
 public:
  explicit RaceFinder(const Launch& launch)
      : launch_(launch), has_fences_(std::ranges::any_of(launch.program->texts, [](auto text) {
          return text.starts_with("membar.gl") ||
                 (text.starts_with("fence") && text.find("gpu") != text.npos);
        })) {}

  void start(const Block& block) override {
    BlockState& state = blocks_[&block] = {};
    state.shared.resize(block.shared.size() / 4 + 1);
    for (int warp = 0; warp < 32; ++warp) state.clocks[warp][warp] = 1;
  }

  void access(const Warp& warp, const Access& access) override {
    BlockState& state = blocks_[warp.block];
    const bool is_shared = access.space == Space::kShared;
    for_each_lane(access.lanes, [&](int lane) {
      const u64 address = access.addresses[lane];
      const Mark mark{
          static_cast<u32>(warp.block->number),
          state.clocks[warp.index][warp.index],
          access.statement,
          static_cast<u8>(warp.index),
          static_cast<u8>(lane),
          static_cast<u8>(access.bytes >= 4 ? 15 : ((1 << access.bytes) - 1) << address % 4),
          access.use};
      History* const words = is_shared ? &state.shared[address / 4] : global_history(address);
      for (u32 i = 0; i < (access.bytes + 3) / 4; ++i) visit(words[i], mark, state, is_shared);
    });
  }

  void sync_warp(const Warp& warp) override {
    ++blocks_[warp.block].clocks[warp.index][warp.index];
  }

  void fence_proxy(const Warp& warp) override {
    BlockState& state = blocks_[warp.block];
    state.fenced[warp.index] = state.clocks[warp.index];
    sync_warp(warp);
  }

  void arrive(const Warp& warp, u32 barrier) override {
    BlockState& state = blocks_[warp.block];
    join(state.arriving[barrier][0], state.clocks[warp.index]);
    join(state.arriving[barrier][1], state.fenced[warp.index]);
    sync_warp(warp);
  }

  void open(const Block& block, u32 barrier) override {
    BlockState& state = blocks_[&block];
    state.opened[barrier] = std::exchange(state.arriving[barrier], {});
  }

  void pass(const Warp& warp, u32 barrier) override {
    BlockState& state = blocks_[warp.block];
    join(state.clocks[warp.index], state.opened[barrier][0]);
    join(state.fenced[warp.index], state.opened[barrier][1]);
  }

 private:
  static constexpr u64 kPageBytes = 1024;

  History* global_history(u64 address) {
    if (address / kPageBytes != last_page_) {
      last_page_ = address / kPageBytes;
      last_histories_ = global_[last_page_].data();
    }
    return last_histories_ + address % kPageBytes / 4;
  }

  static bool is_strong(Use use) { return use == Use::kStrong || use == Use::kAtomic; }

  [[nodiscard]] bool races(const Mark& old, const Mark& now, const BlockState& state) const {
    if ((old.bytes & now.bytes) == 0 || (is_strong(old.use) && is_strong(now.use))) return false;
    if (old.block != now.block) return !has_fences_;  // What fences order is not followed.
    if (old.warp != now.warp) return old.epoch > state.clocks[now.warp][old.warp];
    // A whole warp issues a wgmma, and waits for it.
    if (old.use == Use::kProductRead || now.use == Use::kProductRead) return false;
    return old.lane != now.lane && old.epoch == now.epoch;
  }

  void visit(History& history, const Mark& now, const BlockState& state, bool is_shared) {
    const Mark& write = history.write;
    const auto check = [&](const Mark& old) {
      if (!races(old, now, state)) return;
      report(old, now, is_shared ? "a race in shared memory" : "a race in global memory");
    };
    if (now.use != Use::kCopyEnd) check(write);
    if (now.use == Use::kConstantRead && (write.bytes & now.bytes) != 0)
      report(write, now, "ld.global.nc of what this launch wrote");
    if (now.use == Use::kProductRead && write.bytes != 0 &&
        write.epoch > state.fenced[now.warp][write.warp])
      report(write, now, "no fence.proxy.async between a write and a wgmma");
    if (now.use == Use::kRead || now.use == Use::kConstantRead || now.use == Use::kProductRead) {
      const Mark& last = history.reads[0];
      const bool is_same_warp = last.block == now.block && last.warp == now.warp;
      const Mark& other = history.reads[1];
      const bool keeps_other =
          other.bytes != 0 && (other.block != now.block || other.warp != now.warp);
      if (!is_same_warp || (last.lane != now.lane && !keeps_other)) history.reads[1] = last;
      history.reads[0] = now;
      return;
    }
    for (const Mark& read : history.reads) check(read);
    history.write = now;
  }

  /// Only a kernel's first of each kind.
  void report(const Mark& old, const Mark& now, const char* what) const {
    static auto& seen = *new std::set<std::pair<const Program*, const char*>>();
    if (!seen.emplace(launch_.program, what).second) return;
    ++hazard_count();
    const auto describe = [&](const Mark& mark) {
      return concat("\n  block ", mark.block, ", warp ", +mark.warp, ", lane ", +mark.lane, ", ",
                    launch_.program->describe(mark.statement));
    };
    const std::string text =
        concat("softgpu: HAZARD: ", what, " in ", launch_.name, describe(old), describe(now), "\n");
    std::fputs(text.c_str(), stderr);
  }

  const Launch& launch_;
  const bool has_fences_;
  std::map<const Block*, BlockState> blocks_;
  std::unordered_map<u64, std::array<History, kPageBytes / 4>> global_;
  u64 last_page_ = 0;
  History* last_histories_ = nullptr;
};

}  // namespace

int& hazard_count() {
  static int count = 0;
  return count;
}

std::unique_ptr<Watcher> make_race_finder(const Launch& launch) {
  return std::make_unique<RaceFinder>(launch);
}

}  // namespace softgpu
