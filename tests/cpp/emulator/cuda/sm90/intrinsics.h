#pragma once

// Stands in for src/cuda/sm90/intrinsics.h.

#include "cuda/tensor_cores.h"

namespace gatherops::cuda::sm90 {

struct alignas(8) Barrier {
  std::uint16_t phase;
  std::uint16_t arrivals;
  std::uint16_t missing;
};

}  // namespace gatherops::cuda::sm90

namespace gatherops::emulator {

/// One lane's part of a wgmma.
struct ProductOperands {
  std::array<float, 4>* sums;
  const cuda::Words* a_words;  ///< Or else `a` describes it.
  std::uint64_t a;
  std::uint64_t b;
  int columns;
  bool is_half;
  bool adds;
};

// The warp-wide halves of wgmma's instructions. The last takes the number of groups to leave.
void open_products(const Lanes& lanes);
void start_product(const Lanes& lanes);
void close_products(const Lanes& lanes);
void finish_products(const Lanes& lanes);

void arrive_at_named_barrier(int id, int threads, bool waits);

}  // namespace gatherops::emulator

namespace gatherops::cuda::sm90 {

inline std::byte* tile_memory() { return shared_memory(); }

template <class T>
T shuffle_of_eight(T value, int lane, CallSite site = CallSite::current()) {
  return cuda::shuffle(value, thread_index() / 8 * 8 + lane % 8, site);
}

inline void store16_global(void* to, const Words& words) { store16(to, words); }
inline float fast_reciprocal(float x) { return 1 / x; }

inline void sync_threads(int id, int threads) {
  emulator::arrive_at_named_barrier(id, threads, true);
}
inline void signal_threads(int id, int threads) {
  emulator::arrive_at_named_barrier(id, threads, false);
}

void init_barrier(Barrier& barrier, int arrivals);
void arrive(Barrier& barrier);
void hold_for_copies(Barrier& barrier);
inline bool has_passed(Barrier& barrier, int parity) { return barrier.phase % 2 != parity; }
inline void wait(Barrier& barrier, int parity) { emulator::wait_for_phase(barrier.phase, parity); }

template <int kRegisters>
void lower_registers() {}
template <int kRegisters>
void raise_registers() {}
inline void show_copies_to_products() {}
inline void pin(float& /*value*/) {}
inline void pin(std::uint32_t& /*value*/) {}

inline void open_products(CallSite site = CallSite::current()) {
  emulator::meet_warp(emulator::open_products, nullptr, site);
}
inline void close_products(CallSite site = CallSite::current()) {
  emulator::meet_warp(emulator::close_products, nullptr, site);
}

template <int kGroupsLeft>
void finish_products(CallSite site = CallSite::current()) {
  emulator::yield();  // A producer that may already overwrite an operand does so now.
  int groups_left = kGroupsLeft;
  emulator::meet_warp(emulator::finish_products, &groups_left, site);
}

template <class T, int kN>
void multiply_rows(std::array<float, 4>* sums, std::uint64_t a, std::uint64_t b, bool adds,
                   CallSite site = CallSite::current()) {
  emulator::ProductOperands own{sums, nullptr, a, b, kN, std::is_same_v<T, Half>, adds};
  emulator::meet_warp(emulator::start_product, &own, site);
}

template <class T, int kN>
void add_weighted_rows(std::array<float, 4>* sums, const Words& a, std::uint64_t b,
                       CallSite site = CallSite::current()) {
  emulator::ProductOperands own{sums, &a, 0, b, kN, std::is_same_v<T, Half>, true};
  emulator::meet_warp(emulator::start_product, &own, site);
}

}  // namespace gatherops::cuda::sm90
