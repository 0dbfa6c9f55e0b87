#include "simd/backends.h"

#include <algorithm>
#include <array>
#include <cstdlib>

#include "core/text.h"
#include "gatherops/error.h"
#include "simd/chooser.h"
#include "simd/dispatch.h"

#include <hwy/detect_targets.h>

#ifdef __x86_64__
#include <cpuid.h>
#elif defined(__linux__)
#include <sys/auxv.h>
#endif

namespace gatherops {
namespace {

constexpr std::array kFastestFirst = {CpuBackend::kAvx512, CpuBackend::kAvx2, CpuBackend::kBaseline,
                                      CpuBackend::kReference};

#ifdef __x86_64__

constexpr std::string_view kBaselineName = "sse2";

// Older Clang has no __builtin_cpu_supports("f16c").
bool has_f16c() {
  std::array<unsigned, 4> registers{};
  auto& [eax, ebx, ecx, edx] = registers;
  return __get_cpuid(1, &eax, &ebx, &ecx, &edx) != 0 && (ecx & bit_F16C) != 0;
}

// Each list is the whole of Highway's HWY_TARGET_STR for the target. Highway's own detection lives
// in libhwy, which we do not link.
bool has_avx2() {
  __builtin_cpu_init();
  return __builtin_cpu_supports("ssse3") && __builtin_cpu_supports("sse4.1") &&
         __builtin_cpu_supports("sse4.2") && __builtin_cpu_supports("pclmul") &&
         __builtin_cpu_supports("aes") && __builtin_cpu_supports("avx") &&
         __builtin_cpu_supports("avx2") && __builtin_cpu_supports("bmi") &&
         __builtin_cpu_supports("bmi2") && __builtin_cpu_supports("fma") && has_f16c();
}

bool has_avx512() {
  return has_avx2() && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512cd") &&
         __builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("avx512dq") &&
         __builtin_cpu_supports("avx512bw");
}

simd::BFloat16 bfloat16_of(CpuBackend backend) {
  // Under a flag such as -march=skylake-avx512, the baseline's copy is AVX-512 code too.
  constexpr bool kBaselineIsAvx512 = HWY_STATIC_TARGET == HWY_AVX3;
  if (backend != CpuBackend::kAvx512 && !(backend == CpuBackend::kBaseline && kBaselineIsAvx512))
    return simd::BFloat16::kSlow;
  if (!__builtin_cpu_supports("avx512bf16")) return simd::BFloat16::kAbsent;
  // Intel's cores issue vdpbf16ps at no more than half the rate of a multiply-add.
  return __builtin_cpu_is("amd") ? simd::BFloat16::kFast : simd::BFloat16::kSlow;
}

#else

constexpr std::string_view kBaselineName = "neon";
bool has_avx2() { return false; }
bool has_avx512() { return false; }

simd::BFloat16 bfloat16_of(CpuBackend /*backend*/) {
#ifdef HWCAP2_BF16
  if ((getauxval(AT_HWCAP2) & HWCAP2_BF16) != 0) return simd::BFloat16::kFast;
#endif
  return simd::BFloat16::kAbsent;
}

#endif

}  // namespace

bool simd::can_run(CpuBackend backend) {
  static const bool avx2 = has_avx2();
  static const bool avx512 = has_avx512();
  return backend == CpuBackend::kReference || backend == CpuBackend::kBaseline ||
         (backend == CpuBackend::kAvx2 && avx2) || (backend == CpuBackend::kAvx512 && avx512);
}

simd::Capabilities simd::capabilities_of(CpuBackend backend, int threads) {
  const bool has_vectors = backend != CpuBackend::kReference && can_run(backend);
  return {.instructions = backend,
          .threads = threads,
          .bfloat16 = has_vectors ? bfloat16_of(backend) : BFloat16::kAbsent};
}

std::string simd::available_names() {
  std::string names;
  for (const CpuBackend backend : available_cpu_backends()) {
    names += concat(names.empty() ? "" : ", ", name_of(backend));
  }
  return names;
}

CpuBackend simd::backend_named(std::string_view name, std::string_view source) {
  std::string lower = lower_case(name);
  if (lower == "baseline") return CpuBackend::kBaseline;
  if (lower == "avx3") lower = "avx512";  // Highway's name for it.
  for (const CpuBackend backend : available_cpu_backends()) {
    if (lower == name_of(backend)) return backend;
  }
  throw Error(Error::Kind::kValue, concat(source, " must name a back end that this machine runs (",
                                          available_names(), "), got '", name, "'"));
}

std::vector<CpuBackend> available_cpu_backends() {
  std::vector<CpuBackend> backends;
  std::ranges::copy_if(kFastestFirst, std::back_inserter(backends), simd::can_run);
  return backends;
}

CpuBackend default_cpu_backend() {
  static const CpuBackend chosen = [] {
    const char* forced = std::getenv("GATHEROPS_SIMD");
    if (forced == nullptr || *forced == '\0') return available_cpu_backends().front();
    return simd::backend_named(forced, "GATHEROPS_SIMD");
  }();
  return chosen;
}

std::string_view name_of(CpuBackend backend) noexcept {
  switch (backend) {
    case CpuBackend::kAuto:
      return "auto";
    case CpuBackend::kReference:
      return "reference";
    case CpuBackend::kBaseline:
      return kBaselineName;
    case CpuBackend::kAvx2:
      return "avx2";
    case CpuBackend::kAvx512:
      return "avx512";
  }
  return "an unknown back end";
}

}  // namespace gatherops
