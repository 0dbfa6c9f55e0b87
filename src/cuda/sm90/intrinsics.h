#pragma once

// The instructions of sm_90a: wgmma, mbarriers and named barriers. A warpgroup is 128 threads, from
// a multiple of 128 on.

#include "cuda/tensor_cores.h"

namespace gatherops::cuda::sm90 {

/// The swizzle works on address bits, so tiles start at multiples of 1,024.
GATHEROPS_DEVICE std::byte* tile_memory() {
  extern __shared__ __align__(1024) std::byte tiles[];  // NOLINT(modernize-avoid-c-arrays)
  return tiles;
}

/// From lane `lane` of the caller's own run of eight lanes.
template <class T>
GATHEROPS_DEVICE T shuffle_of_eight(T value, int lane) {
  return __shfl_sync(kAllLanes, value, lane, 8);
}

/// Named barrier `id`, from 1 to 15, opens when `threads` threads have come, by either call.
GATHEROPS_DEVICE void sync_threads(int id, int threads) {
  asm volatile("bar.sync %0, %1;" ::"r"(id), "r"(threads) : "memory");
}

GATHEROPS_DEVICE void signal_threads(int id, int threads) {
  asm volatile("bar.arrive %0, %1;" ::"r"(id), "r"(threads) : "memory");
}

/// An mbarrier. A phase ends at its last arrival, and the next begins with the same count.
struct Barrier {
  std::uint64_t state;
};

GATHEROPS_DEVICE void init_barrier(Barrier& barrier, int arrivals) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(shared_address(&barrier)),
               "r"(arrivals)
               : "memory");
}

GATHEROPS_DEVICE void arrive(Barrier& barrier) {
  asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(shared_address(&barrier))
               : "memory");
}

/// Keeps the phase from ending until the copies that this thread has started have landed. It does
/// not count as an arrival.
GATHEROPS_DEVICE void hold_for_copies(Barrier& barrier) {
  asm volatile("cp.async.mbarrier.arrive.shared::cta.b64 [%0];" ::"r"(shared_address(&barrier))
               : "memory");
}

/// Whether the current phase's parity differs from `parity`. So a new barrier has passed 1.
GATHEROPS_DEVICE bool has_passed(Barrier& barrier, int parity) {
  int passed;
  asm volatile(
      "{.reg .pred p; mbarrier.try_wait.parity.shared::cta.b64 p, [%1], %2; selp.b32 %0, 1, 0, p;}"
      : "=r"(passed)
      : "r"(shared_address(&barrier)), "r"(parity)
      : "memory");
  return passed != 0;
}

/// It has no time limit, as a trap in this loop makes ptxas serialise every wgmma.
GATHEROPS_DEVICE void wait(Barrier& barrier, int parity) {
  while (!has_passed(barrier, parity)) {
  }
}

// A whole warpgroup makes each of the calls below.

template <int kRegisters>
GATHEROPS_DEVICE void lower_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

template <int kRegisters>
GATHEROPS_DEVICE void raise_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

/// Lets later products see the writes to shared memory that this thread has waited for.
GATHEROPS_DEVICE void show_copies_to_products() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

/// A group of products lies between these two. Their registers and tiles are not to be touched
/// until `finish_products` has waited for the group.
GATHEROPS_DEVICE void open_products() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
GATHEROPS_DEVICE void close_products() {
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

template <int kGroupsLeft>
GATHEROPS_DEVICE void finish_products() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kGroupsLeft) : "memory");
}

/// No instruction: keeps the compiler from moving a register's uses across the calls above.
GATHEROPS_DEVICE void pin(float& value) { asm volatile("" : "+f"(value)::"memory"); }
GATHEROPS_DEVICE void pin(std::uint32_t& value) { asm volatile("" : "+r"(value)::"memory"); }

#define GATHEROPS_SUMS_8(i) "+f"(sums[i][0]), "+f"(sums[i][1]), "+f"(sums[i][2]), "+f"(sums[i][3])
#define GATHEROPS_SUMS_32(i)                                                 \
  GATHEROPS_SUMS_8(i), GATHEROPS_SUMS_8((i) + 1), GATHEROPS_SUMS_8((i) + 2), \
      GATHEROPS_SUMS_8((i) + 3)
#define GATHEROPS_SUMS_64 GATHEROPS_SUMS_32(0), GATHEROPS_SUMS_32(4)
#define GATHEROPS_SUMS_128 GATHEROPS_SUMS_64, GATHEROPS_SUMS_32(8), GATHEROPS_SUMS_32(12)
#define GATHEROPS_NAMES_64                                                                     \
  "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, %16, %17, %18, %19, " \
  "%20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31"
#define GATHEROPS_NAMES_128                                                            \
  GATHEROPS_NAMES_64                                                                   \
  ", %32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47, " \
  "%48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"
#define GATHEROPS_WGMMA_OF(type, n, adds, operands, ...)                                         \
  asm volatile("{.reg .pred p; setp.ne.b32 p, " adds ", 0; wgmma.mma_async.sync.aligned.m64n" #n \
               "k16.f32." type "." type " {" GATHEROPS_NAMES_##n "}, " operands ";}"             \
               : GATHEROPS_SUMS_##n                                                              \
               : __VA_ARGS__)
#define GATHEROPS_WGMMA(...)                 \
  if constexpr (std::is_same_v<T, Half>) {   \
    GATHEROPS_WGMMA_OF("f16", __VA_ARGS__);  \
  } else {                                   \
    GATHEROPS_WGMMA_OF("bf16", __VA_ARGS__); \
  }

/// sums[64, kN] = a[64, 16] * transpose(b[kN, 16]), plus the old sums if `adds`. Each warp holds 16
/// rows of the sums, as kN / 8 of mma.sync's fragments. Both operands are descriptors.
template <class T, int kN>
GATHEROPS_DEVICE void multiply_rows(std::array<float, 4>* sums, std::uint64_t a, std::uint64_t b,
                                    bool adds) {
  static_assert(kN == 64 || kN == 128);
  if constexpr (kN == 64) {
    GATHEROPS_WGMMA(64, "%34", "%32, %33, p, 1, 1, 0, 0", "l"(a), "l"(b), "r"(int{adds}))
  } else {
    GATHEROPS_WGMMA(128, "%66", "%64, %65, p, 1, 1, 0, 0", "l"(a), "l"(b), "r"(int{adds}))
  }
}

/// sums[64, kN] += a[64, 16] * b[16, kN]. Each warp holds 16 rows of `a`, as for mma.sync.
template <class T, int kN>
GATHEROPS_DEVICE void add_weighted_rows(std::array<float, 4>* sums, const Words& a,
                                        std::uint64_t b) {
  static_assert(kN == 64 || kN == 128);
  if constexpr (kN == 64) {
    GATHEROPS_WGMMA(64, "1", "{%32, %33, %34, %35}, %36, p, 1, 1, 1", "r"(a[0]), "r"(a[1]),
                    "r"(a[2]), "r"(a[3]), "l"(b))
  } else {
    GATHEROPS_WGMMA(128, "1", "{%64, %65, %66, %67}, %68, p, 1, 1, 1", "r"(a[0]), "r"(a[1]),
                    "r"(a[2]), "r"(a[3]), "l"(b))
  }
}

}  // namespace gatherops::cuda::sm90
