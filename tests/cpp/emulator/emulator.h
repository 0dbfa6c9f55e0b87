#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <source_location>
#include <vector>

#include "cuda/runtime.h"

// Runs CUDA kernels on the host, for tests: one fiber for each thread, one block at a time, each
// warp as far ahead as it may legally get. A fault makes the launch throw. It cannot show speed,
// races between blocks, memory ordering, nvcc's code or tensor-core rounding.

namespace gatherops::emulator {

constexpr int kLanes = 32;

/// Of blocks, of warps and of lanes.
enum class Order : std::uint8_t { kAscending, kDescending, kShuffled };
void set_order(Order order);

/// The tightest limits that the library supports. With one multiprocessor, small cases reach the
/// plans that fill a card.
constexpr cuda::Capabilities kAmpere{.architecture = 86, .shared_bytes = 99 << 10, .processors = 1};
constexpr cuda::Capabilities kHopper{
    .architecture = 90, .shared_bytes = 227 << 10, .processors = 2};
inline cuda::Capabilities card = kAmpere;

/// Emulates a Hopper card while it lives.
struct OnHopper {
  OnHopper() { card = kHopper; }
  ~OnHopper() { card = kAmpere; }
  OnHopper(const OnHopper&) = delete;
  OnHopper& operator=(const OnHopper&) = delete;
};

/// Running totals.
inline int launches = 0;
inline int host_waits = 0;

/// Runs `body` in every thread.
void run_grid(std::size_t blocks, int threads, std::size_t shared_bytes,
              const std::function<void()>& body);

// The rest is for the running thread.

struct Position {
  int thread;
  int block;
  std::byte* shared_memory;
  std::size_t shared_bytes;
  int blocks_run;  ///< By the whole program, so it tells one block's state from another's.
};
const Position& position();

/// Also for the `operation` of meet_warp.
[[noreturn]] void fail(const char* fault);
void wait_for_block();
/// Sleeps while the lowest bit of `phase` is `parity`.
void wait_for_phase(const std::uint16_t& phase, int parity);
/// Lets every other warp run as far as it can.
void yield();

using Lanes = std::array<void*, kLanes>;
/// Waits until all lanes of the warp have come from the same `place`. Then `operation` runs once,
/// on each lane's `operands`.
void meet_warp(void (*operation)(const Lanes&), void* operands, std::source_location place);

/// A 16-byte copy that lands only when it is waited for. A null source gives zeros.
struct Copy {
  void* to;
  const void* from;
  int group;

  void land() const;
};
void start_copy(void* to, const void* from);
void close_copy_group();
void finish_copies(int groups_left);
/// Hands over the copies that have not landed.
std::vector<Copy> take_copies();

/// Memory that starts as NaN, between guard bytes. ASan also sees reads of the guards.
class Buffer {
 public:
  explicit Buffer(std::size_t bytes);
  ~Buffer();
  Buffer(const Buffer&) = delete;
  Buffer& operator=(const Buffer&) = delete;

  [[nodiscard]] std::byte* data() const { return data_; }
  [[nodiscard]] bool guards_intact() const;

 private:
  std::byte* data_;
  std::size_t bytes_;
};

}  // namespace gatherops::emulator
