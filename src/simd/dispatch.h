#pragma once

// Include before any Highway header. A kernel file is compiled once for each target chosen here,
// and GATHEROPS_DISPATCH picks among the copies. Highway is used as headers alone, so the wheel
// needs no libhwy.

#include <type_traits>

#include "gatherops/context.h"

#define HWY_HEADER_ONLY

// Build time grows with each target. The baseline is whatever the compiler's flags imply.
#if defined(__x86_64__)
#define HWY_DISABLED_TARGETS (~(HWY_SSE2 | HWY_AVX2 | HWY_AVX3))
#define HWY_COMPILE_ALL_ATTAINABLE
#elif defined(__aarch64__) && defined(__AARCH64EL__)
#define HWY_DISABLED_TARGETS (~HWY_NEON_WITHOUT_AES)
#else
#error "gatherops supports x86-64 and little-endian AArch64"
#endif

namespace gatherops::simd {

template <class Function>
Function* choose(CpuBackend backend, Function* baseline, std::type_identity_t<Function*> avx2,
                 std::type_identity_t<Function*> avx512) {
  if (backend == CpuBackend::kAvx512 && avx512 != nullptr) return avx512;
  if (backend == CpuBackend::kAvx2 && avx2 != nullptr) return avx2;
  return baseline;
}

}  // namespace gatherops::simd

/// The copy of `function`, defined in namespace HWY_NAMESPACE, for a SIMD back end.
#define GATHEROPS_DISPATCH(backend, function)                                                   \
  ::gatherops::simd::choose(backend, &HWY_STATIC_DISPATCH(function), HWY_CHOOSE_AVX2(function), \
                            HWY_CHOOSE_AVX3(function))
