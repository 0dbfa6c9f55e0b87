#pragma once

// mma.sync, ldmatrix and cp.async.

#include "cuda/numbers.h"

namespace gatherops::cuda {

/// sums += a * b, for a 16 x 16 `a` and a 16 x 8 `b` of 16-bit T, spread over a warp. Lane l holds
/// rows l / 4 and l / 4 + 8 of the sums, in columns 2 * (l % 4) and the next.
template <class T>
GATHEROPS_DEVICE void mma(std::array<float, 4>& sums, const Words& a, std::uint32_t b0,
                          std::uint32_t b1) {
#define GATHEROPS_MMA(type)                                                  \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type                 \
      ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])           \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))
  if constexpr (std::is_same_v<T, Half>) {
    GATHEROPS_MMA("f16");
  } else {
    GATHEROPS_MMA("bf16");
  }
#undef GATHEROPS_MMA
}

/// Four 8 x 8 matrices of 16-bit elements from shared memory, one into each word. Lane l gives row
/// l % 8 of matrix l / 8.
template <bool kTransposed>
GATHEROPS_DEVICE Words load_matrices(const void* row) {
  Words words;
#define GATHEROPS_LDMATRIX(form)                                                          \
  asm volatile("ldmatrix.sync.aligned.m8n8.x4" form ".shared.b16 {%0, %1, %2, %3}, [%4];" \
               : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])           \
               : "r"(shared_address(row))                                                 \
               : "memory")
  if constexpr (kTransposed) {
    GATHEROPS_LDMATRIX(".trans");
  } else {
    GATHEROPS_LDMATRIX("");
  }
#undef GATHEROPS_LDMATRIX
  return words;
}

/// Starts to copy 16 bytes to shared memory; or unless `valid`, zeros, whatever `from` is.
GATHEROPS_DEVICE void start_copy(void* to, const void* from, bool valid) {
  asm volatile(
      "{.reg .pred p; setp.eq.b32 p, %2, 0; cp.async.cg.shared.global [%0], [%1], 16, p;}" ::"r"(
          shared_address(to)),
      "l"(from), "r"(int{valid})
      : "memory");
}

GATHEROPS_DEVICE void close_copy_group() { asm volatile("cp.async.commit_group;" ::: "memory"); }

/// Waits for all but the calling thread's last kGroupsLeft groups.
template <int kGroupsLeft>
GATHEROPS_DEVICE void finish_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kGroupsLeft) : "memory");
}

}  // namespace gatherops::cuda
