#pragma once

#include <cstdint>

#include "core/chooser.h"
#include "core/dtype.h"
#include "gatherops/context.h"

namespace gatherops::simd {

/// What a back end makes of the dot products in simd/bfloat16-inl.h.
enum class BFloat16 : std::uint8_t {
  kAbsent,
  kSlow,  ///< No faster than float32, or a model in software.
  kFast,
};

struct Capabilities {
  /// The instructions that kernels may use; never kAuto.
  CpuBackend instructions;
  int threads;
  BFloat16 bfloat16 = BFloat16::kAbsent;
};

/// Those of this machine, on a back end other than kAuto.
Capabilities capabilities_of(CpuBackend backend, int threads);

/// A CPU kernel gets a context whose `cpu_backend` is the capabilities' instructions.
template <class Call, class Result = void>
using Chooser = gatherops::Chooser<Call, Capabilities, const Context, Result>;

inline bool has_vectors(const Capabilities& cpu) {
  return cpu.instructions != CpuBackend::kReference;
}

inline bool has_bfloat16(const Capabilities& cpu) { return cpu.bfloat16 != BFloat16::kAbsent; }

template <class Call>
bool has_fast_bfloat16(const Call& /*call*/, const Capabilities& cpu) {
  return cpu.bfloat16 == BFloat16::kFast;
}

/// Whether vector code loads and stores this dtype.
constexpr bool is_vector_dtype(DType dtype) { return dtype == DType::kFloat32 || is_half(dtype); }
constexpr bool is_vector_cache_dtype(DType dtype) {
  return is_vector_dtype(dtype) || is_quantized(dtype);
}

}  // namespace gatherops::simd
