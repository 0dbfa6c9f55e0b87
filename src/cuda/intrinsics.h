#pragma once

// Everything in a kernel that is not plain C++. Warp operations need all 32 lanes, and a barrier
// needs the whole block.

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_fp8.h>

#include <array>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <type_traits>

#define GATHEROPS_DEVICE __device__ __forceinline__
#define GATHEROPS_UNROLL _Pragma("unroll")
#define GATHEROPS_NO_UNROLL _Pragma("unroll 1")

namespace gatherops::cuda {

using Words = std::array<std::uint32_t, 4>;
constexpr unsigned kAllLanes = ~0U;

GATHEROPS_DEVICE int thread_index() { return static_cast<int>(threadIdx.x); }
/// Keeps the compiler from computing what depends on it before a loop, and holding it in registers.
GATHEROPS_DEVICE int thread_index_again() {
  int index;
  asm volatile("mov.u32 %0, %%tid.x;" : "=r"(index));
  return index;
}
GATHEROPS_DEVICE int block_index() { return static_cast<int>(blockIdx.x); }

GATHEROPS_DEVICE std::byte* shared_memory() {
  extern __shared__ __align__(128) std::byte memory[];  // NOLINT(modernize-avoid-c-arrays)
  return memory;
}

GATHEROPS_DEVICE void sync_block() { __syncthreads(); }
/// It is a barrier too.
GATHEROPS_DEVICE bool any_of_block(bool vote) { return __syncthreads_or(vote) != 0; }
GATHEROPS_DEVICE void sync_warp() { __syncwarp(); }
GATHEROPS_DEVICE unsigned ballot(bool vote) { return __ballot_sync(kAllLanes, vote); }

template <class T>
GATHEROPS_DEVICE T shuffle(T value, int lane) {
  return __shfl_sync(kAllLanes, value, lane);
}

template <class T>
GATHEROPS_DEVICE T shuffle_xor(T value, int mask) {
  return __shfl_xor_sync(kAllLanes, value, mask);
}

/// The lanes whose `key` has the same `bit` as this lane's.
GATHEROPS_DEVICE unsigned lanes_alike(int key, int bit) {
  unsigned lanes;
  asm volatile(
      "{.reg .pred p; and.b32 %0, %1, %2; setp.ne.u32 p, %0, 0;"
      " vote.sync.ballot.b32 %0, p, 0xffffffff; @!p not.b32 %0, %0;}"
      : "=&r"(lanes)
      : "r"(key), "r"(1 << bit));
  return lanes;
}

GATHEROPS_DEVICE int sum_of_warp(int value) { return __reduce_add_sync(kAllLanes, value); }

GATHEROPS_DEVICE Words load16(const void* from) {
  const uint4 words = *static_cast<const uint4*>(from);
  return {words.x, words.y, words.z, words.w};
}

/// From memory that this kernel does not write.
GATHEROPS_DEVICE Words load_constant16(const void* from) {
  const uint4 words = __ldg(static_cast<const uint4*>(from));
  return {words.x, words.y, words.z, words.w};
}

/// Likewise, for 8 or 16 bytes.
template <class T>
GATHEROPS_DEVICE T load_constant(const T* from) {
  using Whole = std::conditional_t<sizeof(T) == 8, uint2, uint4>;
  static_assert(alignof(T) == sizeof(Whole));
  const Whole words = __ldg(reinterpret_cast<const Whole*>(from));
  T value;
  memcpy(&value, &words, sizeof(T));
  return value;
}

/// Likewise, and it leaves L1 to other data. It is volatile, so that it stays behind its range
/// test.
template <class T>
GATHEROPS_DEVICE T load_once(const T* from) {
  static_assert(alignof(T) == sizeof(T));
  std::array<std::conditional_t<sizeof(T) == 2, std::uint16_t, std::uint32_t>, (sizeof(T) + 3) / 4>
      w;
#define GATHEROPS_LOAD "ld.global.nc.L1::no_allocate"
  if constexpr (sizeof(T) == 2) {
    asm volatile(GATHEROPS_LOAD ".b16 %0, [%1];" : "=h"(w[0]) : "l"(from));
  } else if constexpr (sizeof(T) == 4) {
    asm volatile(GATHEROPS_LOAD ".b32 %0, [%1];" : "=r"(w[0]) : "l"(from));
  } else if constexpr (sizeof(T) == 8) {
    asm volatile(GATHEROPS_LOAD ".v2.b32 {%0, %1}, [%2];" : "=r"(w[0]), "=r"(w[1]) : "l"(from));
  } else {
    asm volatile(GATHEROPS_LOAD ".v4.b32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(w[0]), "=r"(w[1]), "=r"(w[2]), "=r"(w[3])
                 : "l"(from));
  }
#undef GATHEROPS_LOAD
  T value;
  memcpy(&value, &w, sizeof(T));
  return value;
}

/// Keeps the compiler from taking a base address apart, and adding it up again for every load.
template <class T>
GATHEROPS_DEVICE T* pinned(T* pointer) {
  asm("" : "+l"(pointer));
  return pointer;
}

GATHEROPS_DEVICE unsigned shared_address(const void* pointer) {
  return static_cast<unsigned>(__cvta_generic_to_shared(pointer));
}

/// Both are in PTX, as nvcc splits the store of a uint4 into four.
GATHEROPS_DEVICE void store16_global(void* to, const Words& words) {
  asm volatile("st.global.v4.b32 [%0], {%1, %2, %3, %4};" ::"l"(to), "r"(words[0]), "r"(words[1]),
               "r"(words[2]), "r"(words[3]));
}

GATHEROPS_DEVICE void store16_shared(void* to, const Words& words) {
  asm volatile("st.shared.v4.b32 [%0], {%1, %2, %3, %4};" ::"r"(shared_address(to)), "r"(words[0]),
               "r"(words[1]), "r"(words[2]), "r"(words[3])
               : "memory");
}

template <class T>
GATHEROPS_DEVICE void atomic_add(T* to, T value) {
  atomicAdd(to, value);
}

template <class T>
GATHEROPS_DEVICE void atomic_or(T* to, T value) {
  atomicOr(to, value);
}

template <class T>
GATHEROPS_DEVICE void atomic_max(T* to, T value) {
  atomicMax(to, value);
}

/// Returns the count from before.
GATHEROPS_DEVICE int take_tickets(int* counter, int count) { return atomicAdd(counter, count); }

GATHEROPS_DEVICE void atomic_and(unsigned* to, unsigned value) { atomicAnd(to, value); }

template <class T>
GATHEROPS_DEVICE void atomic_min(T* to, T value) {
  atomicMin(to, value);
}

/// Returns what was there.
template <class T>
GATHEROPS_DEVICE T atomic_swap_if(T* to, T expected, T value) {
  return atomicCAS(to, expected, value);
}

/// To 16 aligned bytes.
GATHEROPS_DEVICE void atomic_add4(float* to, const std::array<float, 4>& values) {
#if __CUDA_ARCH__ >= 900
  atomicAdd(reinterpret_cast<float4*>(to), make_float4(values[0], values[1], values[2], values[3]));
#else
  GATHEROPS_UNROLL
  for (int i = 0; i < 4; ++i) atomicAdd(to + i, values[i]);
#endif
}

GATHEROPS_DEVICE int count_bits(unsigned bits) { return __popc(bits); }
GATHEROPS_DEVICE int lowest_bit(unsigned bits) { return __ffs(static_cast<int>(bits)) - 1; }

GATHEROPS_DEVICE float fast_exp2(float x) {
  float result;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(x));
  return result;
}

GATHEROPS_DEVICE float fast_log2(float x) { return __log2f(x); }

GATHEROPS_DEVICE float widen_half(std::uint16_t bits) {
  return __half2float(__ushort_as_half(bits));
}

/// Both round to nearest even, and put `low` in the low half.
GATHEROPS_DEVICE std::uint32_t narrow_halves(float low, float high) {
  std::uint32_t bits;
  asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(bits) : "f"(high), "f"(low));
  return bits;
}

GATHEROPS_DEVICE std::uint32_t narrow_bfloats(float low, float high) {
  std::uint32_t bits;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(bits) : "f"(high), "f"(low));
  return bits;
}

/// Two float8_e4m3fn as two float16.
GATHEROPS_DEVICE std::uint32_t float8s_as_halves(std::uint16_t bits) {
  const __half2_raw halves = __nv_cvt_fp8x2_to_halfraw2(bits, __NV_E4M3);
  return halves.x | std::uint32_t{halves.y} << 16;
}

/// Rounds to nearest even, and saturates.
GATHEROPS_DEVICE std::uint8_t narrow_float8(float value) {
  return __nv_cvt_float_to_fp8(value, __NV_SATFINITE, __NV_E4M3);
}

}  // namespace gatherops::cuda
