#pragma once

// Include before any Highway header. A kernel file is compiled once for each target chosen here,
// and GATHEROPS_DISPATCH picks among the copies. Highway is used as headers alone, so the wheel
// needs no libhwy.

#include <stdexcept>
#include <string>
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

/// A null copy is one that this architecture does not have.
template <class Function>
Function* choose(CpuBackend backend, Function* baseline, std::type_identity_t<Function*> avx2,
                 std::type_identity_t<Function*> avx512) {
  Function* copy = nullptr;
  switch (backend) {
    case CpuBackend::kBaseline:
      copy = baseline;
      break;
    case CpuBackend::kAvx2:
      copy = avx2;
      break;
    case CpuBackend::kAvx512:
      copy = avx512;
      break;
    case CpuBackend::kAuto:
    case CpuBackend::kReference:
      break;
  }
  if (copy != nullptr) return copy;
  throw std::logic_error("gatherops: no vector code was built for " +
                         std::string(name_of(backend)));
}

}  // namespace gatherops::simd

/// The copy of `function`, defined in namespace HWY_NAMESPACE, for a SIMD back end.
#define GATHEROPS_DISPATCH(backend, function)                                                   \
  ::gatherops::simd::choose(backend, &HWY_STATIC_DISPATCH(function), HWY_CHOOSE_AVX2(function), \
                            HWY_CHOOSE_AVX3(function))
