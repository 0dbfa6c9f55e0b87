#pragma once

// Stands in for src/cuda/tensor_cores.h.

#include "cuda/numbers.h"

namespace gatherops::emulator {

struct MmaOperands {
  std::array<float, 4> sums;
  cuda::Words a;
  std::array<std::uint32_t, 2> b;
};

struct MatrixOperands {
  const void* row;
  cuda::Words words;
};

void multiply_halves(const Lanes& lanes);
void multiply_bfloats(const Lanes& lanes);
void load_plain(const Lanes& lanes);
void load_transposed(const Lanes& lanes);

}  // namespace gatherops::emulator

namespace gatherops::cuda {

template <class T>
void mma(std::array<float, 4>& sums, const Words& a, std::uint32_t b0, std::uint32_t b1,
         CallSite site = CallSite::current()) {
  emulator::MmaOperands own{sums, a, {b0, b1}};
  emulator::meet_warp(
      std::is_same_v<T, Half> ? emulator::multiply_halves : emulator::multiply_bfloats, &own, site);
  sums = own.sums;
}

/// A card keeps the first kilobyte for itself.
constexpr unsigned kFirstSharedAddress = 1024;

inline unsigned shared_address(const void* pointer) {
  return kFirstSharedAddress + (static_cast<const std::byte*>(pointer) - shared_memory());
}

template <bool kTransposed>
Words load_matrices(const void* row, CallSite site = CallSite::current()) {
  emulator::MatrixOperands own{row, load16(row)};  // The load checks the address.
  emulator::meet_warp(kTransposed ? emulator::load_transposed : emulator::load_plain, &own, site);
  return own.words;
}

inline void start_copy(void* to, const void* from, bool valid) {
  store16(to, valid ? load16(from) : Words{});  // Likewise.
  emulator::start_copy(to, valid ? from : nullptr);
}

inline void close_copy_group() { emulator::close_copy_group(); }

template <int kGroupsLeft>
void finish_copies() {
  emulator::finish_copies(kGroupsLeft);
}

}  // namespace gatherops::cuda
