#pragma once

#include "core/chooser.h"
#include "core/dtype.h"
#include "gatherops/context.h"

namespace gatherops::simd {

struct Capabilities {
  /// The instructions that kernels may use; never kAuto.
  CpuBackend instructions;
  int threads;
};

/// A CPU kernel gets a context whose `cpu_backend` is the capabilities' instructions.
template <class Call, class Result = void>
using Chooser = gatherops::Chooser<Call, Capabilities, const Context, Result>;

inline bool has_vectors(const Capabilities& cpu) {
  return cpu.instructions != CpuBackend::kReference;
}

/// Whether vector code loads and stores this dtype.
constexpr bool is_vector_dtype(DType dtype) { return dtype == DType::kFloat32 || is_half(dtype); }
constexpr bool is_vector_cache_dtype(DType dtype) {
  return is_vector_dtype(dtype) || is_quantized(dtype);
}

}  // namespace gatherops::simd
