#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <deque>
#include <numeric>
#include <random>
#include <ranges>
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

enum class State : std::uint8_t { kRunnable, kAtWarp, kAtBlock, kAtPhase, kYielded, kDone };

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
  const std::uint16_t* phase = nullptr;
  int parity = 0;

  [[nodiscard]] bool can_run() const {
    return state == State::kRunnable || (state == State::kAtPhase && *phase % 2 != parity);
  }
};

Order order = Order::kAscending;
std::deque<Thread> pool;  // NOLINT(bugprone-throwing-static-initialization)
Fiber scheduler;
Thread* current = nullptr;
const std::function<void()>* kernel = nullptr;
const char* reported_fault = nullptr;
bool is_in_a_fiber = false;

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

/// Runs a warp until none of its lanes can go on, and returns whether any did.
bool run_warp(int warp, std::span<const int> lane_order, int block) {
  std::array<Thread*, kLanes> lanes{};
  for (int lane = 0; lane < kLanes; ++lane) {
    lanes[lane] = &pool[warp * kLanes + lane];
    if (lanes[lane]->state == State::kYielded) lanes[lane]->state = State::kRunnable;
  }
  for (bool moved = false;;) {
    int meeting = 0;
    bool more_may_come = false;
    Lanes operands{};
    for (const int lane : lane_order) {
      current = lanes[lane];
      if (current->can_run()) {
        moved = is_in_a_fiber = true;
        scheduler.switch_to(current->fiber);
        is_in_a_fiber = false;
      }
      if (reported_fault != nullptr) abandon(std::exchange(reported_fault, nullptr), block);
      meeting += static_cast<int>(current->state == State::kAtWarp);
      more_may_come |= current->state == State::kAtPhase || current->state == State::kYielded;
      operands[lane] = current->operands;
    }
    if (meeting == 0 || more_may_come) return moved;
    const Thread& first = *lanes[0];
    for (Thread* lane : lanes) {
      if (meeting < kLanes || lane->operation != first.operation ||
          lane->place.line() != first.place.line()) {
        abandon(concat("a divergent warp operation near ", lane->place.file_name(), ":",
                       lane->place.line()),
                block);
      }
      lane->state = State::kRunnable;
    }
    first.operation(operands);
  }
}

void run_block(int block, int threads, std::size_t shared_bytes) {
  static int blocks_run = 0;
  ++blocks_run;
  const Buffer shared(shared_bytes);
  const auto own = std::views::take(pool, threads);
  for (int i = 0; i < threads; ++i) {
    pool[i].position = {i, block, shared.data(), shared_bytes, blocks_run};
    pool[i].state = State::kRunnable;
    pool[i].copies.clear();
  }
  const auto in_state = [&](State state) { return std::ranges::count(own, state, &Thread::state); };
  while (in_state(State::kDone) < threads) {
    bool moved = false;
    const std::vector<int> lane_order = in_order(kLanes);
    for (const int warp : in_order(threads / kLanes)) moved |= run_warp(warp, lane_order, block);
    if (in_state(State::kAtBlock) == threads) {
      for (Thread& thread : own) thread.state = State::kRunnable;
    } else if (!moved) {
      abandon(
          in_state(State::kAtBlock) > 0 ? "a barrier that some threads never reach" : "a deadlock",
          block);
    }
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
  if (!is_in_a_fiber) abandon(fault, current->position.block);
  reported_fault = fault;
  suspend(State::kDone);
  std::abort();  // Never resumed.
}

void wait_for_block() { suspend(State::kAtBlock); }

void wait_for_phase(const std::uint16_t& phase, int parity) {
  current->phase = &phase;
  current->parity = parity;
  if (phase % 2 == parity) suspend(State::kAtPhase);
}

void yield() { suspend(State::kYielded); }

void meet_warp(void (*operation)(const Lanes&), void* operands, std::source_location place) {
  current->operation = operation;
  current->operands = operands;
  current->place = place;
  suspend(State::kAtWarp);
}

void Copy::land() const { from != nullptr ? std::memcpy(to, from, 16) : std::memset(to, 0, 16); }

void start_copy(void* to, const void* from) {
  std::memset(to, 0xFF, 16);  // A thread that still reads the old bytes gets NaN.
  current->copies.push_back({.to = to, .from = from, .group = current->copy_group});
}

void close_copy_group() { ++current->copy_group; }

void finish_copies(int groups_left) {
  std::erase_if(current->copies, [&](const Copy& copy) {
    if (copy.group >= current->copy_group - groups_left) return false;
    copy.land();
    return true;
  });
}

std::vector<Copy> take_copies() { return std::exchange(current->copies, {}); }

}  // namespace gatherops::emulator
