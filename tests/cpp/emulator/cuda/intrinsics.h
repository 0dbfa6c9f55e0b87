#pragma once

// Stands in for src/cuda/intrinsics.h.

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <utility>
#include <vector>

#include "core/element.h"
#include "emulator.h"

// NOLINTBEGIN(bugprone-reserved-identifier)
#define __global__
#define __device__
#define __grid_constant__
#define __launch_bounds__(...)
// NOLINTEND(bugprone-reserved-identifier)
#define GATHEROPS_DEVICE inline
#define GATHEROPS_UNROLL
#define GATHEROPS_NO_UNROLL

namespace gatherops::cuda {

using Words = std::array<std::uint32_t, 4>;
using CallSite = std::source_location;

inline int thread_index() { return emulator::position().thread; }
inline int thread_index_again() { return thread_index(); }
inline int block_index() { return emulator::position().block; }
inline std::byte* shared_memory() { return emulator::position().shared_memory; }
inline void sync_block() { emulator::wait_for_block(); }

inline void sync_warp(CallSite site = CallSite::current()) {
  emulator::meet_warp([](const emulator::Lanes&) {}, nullptr, site);
}

inline unsigned ballot(bool vote, CallSite site = CallSite::current()) {
  unsigned votes = vote ? 1 : 0;
  const auto collect = [](const emulator::Lanes& lanes) {
    unsigned all = 0;
    for (int lane = 0; lane < emulator::kLanes; ++lane)
      all |= *static_cast<unsigned*>(lanes[lane]) << lane;
    for (void* const lane : lanes) *static_cast<unsigned*>(lane) = all;
  };
  emulator::meet_warp(collect, &votes, site);
  return votes;
}

template <class T>
T shuffle(T value, int lane, CallSite site = CallSite::current()) {
  struct Operands {
    T given;
    T taken;
    int from;
  } own{value, value, lane & (emulator::kLanes - 1)};
  const auto exchange = [](const emulator::Lanes& lanes) {
    for (void* const each : lanes) {
      auto& operands = *static_cast<Operands*>(each);
      operands.taken = static_cast<Operands*>(lanes[operands.from])->given;
    }
  };
  emulator::meet_warp(exchange, &own, site);
  return own.taken;
}

template <class T>
T shuffle_xor(T value, int mask, CallSite site = CallSite::current()) {
  return cuda::shuffle(value, thread_index() ^ mask, site);
}

inline unsigned lanes_alike(int key, int bit, CallSite site = CallSite::current()) {
  const bool set = (key >> bit & 1) != 0;
  const unsigned lanes = ballot(set, site);
  return set ? lanes : ~lanes;
}

inline int sum_of_warp(int value, CallSite site = CallSite::current()) {
  const auto add = [](const emulator::Lanes& lanes) {
    int sum = 0;
    for (void* const lane : lanes) sum += *static_cast<int*>(lane);
    for (void* const lane : lanes) *static_cast<int*>(lane) = sum;
  };
  emulator::meet_warp(add, &value, site);
  return value;
}

inline void require_aligned(const void* address, std::size_t bytes = 16) {
  if (reinterpret_cast<std::uintptr_t>(address) % bytes != 0)
    emulator::fail("a misaligned vector access");
}

inline Words load16(const void* from) {
  require_aligned(from);
  Words words;
  std::memcpy(words.data(), from, sizeof(words));
  return words;
}

inline Words load_constant16(const void* from) { return load16(from); }

template <class T>
T load_once(const T* from) {
  require_aligned(from, sizeof(T));
  return *from;
}

template <class T>
T load_constant(const T* from) {
  return load_once(from);
}

template <class T>
T* pinned(T* pointer) {
  return pointer;
}

inline void store16(void* to, const Words& words) {
  require_aligned(to);
  std::memcpy(to, words.data(), sizeof(words));
}

template <class T>
void atomic_add(T* to, T value) {
  *to += value;
}

template <class T>
void atomic_or(T* to, T value) {
  *to |= value;
}

template <class T>
void atomic_max(T* to, T value) {
  *to = std::max(*to, value);
}

inline void atomic_add4(float* to, const std::array<float, 4>& values) {
  require_aligned(to);
  for (int i = 0; i < 4; ++i) to[i] += values[i];
}

inline int take_tickets(int* counter, int count) {
  return std::exchange(*counter, *counter + count);
}
inline void atomic_and(unsigned* to, unsigned value) { *to &= value; }
inline void atomic_min(unsigned* to, unsigned value) { *to = std::min(*to, value); }

template <class T>
T atomic_swap_if(T* to, T expected, T value) {
  return std::exchange(*to, *to == expected ? value : *to);
}

inline int count_bits(unsigned bits) { return std::popcount(bits); }
inline int lowest_bit(unsigned bits) { return std::countr_zero(bits); }
inline float fast_exp2(float x) { return std::exp2(x); }
inline float fast_log2(float x) { return std::log2(x); }

inline float widen_half(std::uint16_t bits) {
  static const auto table = [] {
    std::vector<float> floats(1 << 16);
    for (std::size_t i = 0; i < floats.size(); ++i) {
      floats[i] =
          static_cast<float>(load_element(DType::kFloat16, reinterpret_cast<const std::byte*>(&i)));
    }
    return floats;
  }();
  return table[bits];
}

inline std::uint32_t narrow_two(DType dtype, float low, float high) {
  std::array<std::byte, 4> bytes{};
  store_element(dtype, bytes.data(), low);
  store_element(dtype, bytes.data() + 2, high);
  return std::bit_cast<std::uint32_t>(bytes);
}

inline std::uint32_t narrow_halves(float low, float high) {
  return narrow_two(DType::kFloat16, low, high);
}
inline std::uint32_t narrow_bfloats(float low, float high) {
  return narrow_two(DType::kBFloat16, low, high);
}

inline std::uint32_t float8s_as_halves(std::uint16_t bits) {
  static const auto table = [] {
    std::array<std::uint32_t, 256> halves{};
    for (std::size_t i = 0; i < halves.size(); ++i) {
      const auto byte = static_cast<std::byte>(i);
      halves[i] = narrow_halves(static_cast<float>(load_element(DType::kFloat8E4M3, &byte)), 0);
    }
    return halves;
  }();
  return table[bits & 0xFF] | table[bits >> 8] << 16;
}

inline std::uint8_t narrow_float8(float value) {
  std::byte bits{};
  store_element(DType::kFloat8E4M3, &bits, value);
  return static_cast<std::uint8_t>(bits);
}

}  // namespace gatherops::cuda
