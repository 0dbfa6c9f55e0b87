#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <deque>
#include <numeric>
#include <random>
#include <span>
#include <stdexcept>
#include <string>
#include <utility>
#include <vector>

#include "core/text.h"
#include "emulator.h"
#include "fiber.h"

namespace gatherops::emulator {
namespace {

enum class State : std::uint8_t { kRunnable, kAtWarp, kAtBlock, kDone };

struct Copy {
  void* to;
  const void* from;
  int group;
};

void run_thread();

struct Thread {
  Fiber fiber{run_thread};
  Position position{};
  State state = State::kDone;
  void (*operation)(const Lanes&) = nullptr;
  void* operands = nullptr;
  std::source_location place;
  std::vector<Copy> copies;
  int copy_group = 0;
};

Order order = Order::kAscending;
std::deque<Thread> pool;  // NOLINT(bugprone-throwing-static-initialization)
Fiber scheduler;
Thread* current = nullptr;
const std::function<void()>* kernel = nullptr;
const char* reported_fault = nullptr;

void suspend(State state) {
  current->state = state;
  current->fiber.switch_to(scheduler);
}

void run_thread() {
  for (;;) {
    (*kernel)();
    suspend(State::kDone);
  }
}

std::vector<int> in_order(std::size_t count) {
  static std::mt19937 random;  // NOLINT(bugprone-random-generator-seed): runs must repeat.
  std::vector<int> numbers(count);
  std::iota(numbers.begin(), numbers.end(), 0);
  if (order == Order::kDescending) std::ranges::reverse(numbers);
  if (order == Order::kShuffled) std::ranges::shuffle(numbers, random);
  return numbers;
}

[[noreturn]] void abandon(const std::string& fault, int block) {
  pool.clear();  // Some are in the middle of the kernel.
  throw std::runtime_error(concat("emulator: ", fault, " in block ", block));
}

/// Runs a warp until all its lanes are done or at the block's barrier.
void run_warp(int warp, std::span<const int> lane_order, int block) {
  std::array<Thread*, kLanes> lanes{};
  for (int lane = 0; lane < kLanes; ++lane) lanes[lane] = &pool[warp * kLanes + lane];
  for (;;) {
    int meeting = 0;
    Lanes operands{};
    for (const int lane : lane_order) {
      current = lanes[lane];
      scheduler.switch_to(current->fiber);
      if (reported_fault != nullptr) abandon(std::exchange(reported_fault, nullptr), block);
      meeting += static_cast<int>(current->state == State::kAtWarp);
      operands[lane] = current->operands;
    }
    if (meeting == 0) return;
    const Thread& first = *lanes[0];
    for (const Thread* lane : lanes) {
      if (meeting < kLanes || lane->operation != first.operation ||
          lane->place.line() != first.place.line()) {
        abandon(concat("a divergent warp operation near ", lane->place.file_name(), ":",
                       lane->place.line()),
                block);
      }
    }
    first.operation(operands);
  }
}

void run_block(int block, int threads, std::size_t shared_bytes) {
  const Buffer shared(shared_bytes);
  for (int i = 0; i < threads; ++i) {
    pool[i].position = {.thread = i, .block = block, .shared_memory = shared.data()};
    pool[i].copies.clear();
  }
  for (int waiting = threads; waiting > 0;) {
    const std::vector<int> lane_order = in_order(kLanes);
    for (const int warp : in_order(threads / kLanes)) run_warp(warp, lane_order, block);
    waiting = static_cast<int>(
        std::count_if(pool.begin(), pool.begin() + threads,
                      [](const Thread& thread) { return thread.state == State::kAtBlock; }));
    if (waiting > 0 && waiting < threads) abandon("a barrier that some threads never reach", block);
  }
  if (!shared.guards_intact()) abandon("an overrun of shared memory", block);
}

}  // namespace

void set_order(Order next) { order = next; }

void run_grid(std::size_t blocks, int threads, std::size_t shared_bytes,
              const std::function<void()>& body) {
  kernel = &body;
  while (std::ssize(pool) < threads) pool.emplace_back();
  for (const int block : in_order(blocks)) run_block(block, threads, shared_bytes);
}

const Position& position() { return current->position; }

void fail(const char* fault) {
  reported_fault = fault;
  suspend(State::kDone);
  std::abort();  // Never resumed.
}

void wait_for_block() { suspend(State::kAtBlock); }

void meet_warp(void (*operation)(const Lanes&), void* operands, std::source_location place) {
  current->operation = operation;
  current->operands = operands;
  current->place = place;
  suspend(State::kAtWarp);
}

void start_copy(void* to, const void* from) {
  std::memset(to, 0xFF, 16);  // A thread that still reads the old bytes gets NaN.
  current->copies.push_back({.to = to, .from = from, .group = current->copy_group});
}

void close_copy_group() { ++current->copy_group; }

void finish_copies(int groups_left) {
  std::erase_if(current->copies, [&](const Copy& copy) {
    if (copy.group >= current->copy_group - groups_left) return false;
    copy.from != nullptr ? std::memcpy(copy.to, copy.from, 16) : std::memset(copy.to, 0, 16);
    return true;
  });
}

}  // namespace gatherops::emulator
