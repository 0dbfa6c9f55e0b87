#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <limits>
#include <stdexcept>
#include <string>
#include <string_view>

#include "gatherops/tensor.h"

// The one table of dtypes. A switch on a DType has no default, so the compiler lists every place
// that a new dtype must reach.

namespace gatherops {

enum class DTypeKind : std::uint8_t { kUnknown, kFloating, kIndex, kBool, kQuantized };

struct DTypeInfo {
  std::string_view name;
  DTypeKind kind;
  int fraction_bits = 0;
  int exponent_bias = 0;
};

constexpr DTypeInfo info_of(DType dtype) {
  switch (dtype) {
    case DType::kFloat32:
      return {"float32", DTypeKind::kFloating, 23, 127};
    case DType::kFloat16:
      return {"float16", DTypeKind::kFloating, 10, 15};
    case DType::kBFloat16:
      return {"bfloat16", DTypeKind::kFloating, 7, 127};
    case DType::kFloat64:
      return {"float64", DTypeKind::kFloating, 52, 1023};
    case DType::kInt32:
      return {"int32", DTypeKind::kIndex};
    case DType::kInt64:
      return {"int64", DTypeKind::kIndex};
    case DType::kBool:
      return {"bool", DTypeKind::kBool};
    case DType::kFloat8E4M3:
      return {"float8_e4m3fn", DTypeKind::kQuantized, 3, 7};
    case DType::kInt8:
      return {"int8", DTypeKind::kQuantized};
  }
  return {"an unknown dtype", DTypeKind::kUnknown};
}

constexpr std::array kAllDTypes{DType::kFloat32, DType::kFloat16,    DType::kBFloat16,
                                DType::kFloat64, DType::kInt32,      DType::kInt64,
                                DType::kBool,    DType::kFloat8E4M3, DType::kInt8};
// NOLINTNEXTLINE(clang-analyzer-optin.core.EnumCastOutOfRange)
static_assert(info_of(static_cast<DType>(kAllDTypes.size())).kind == DTypeKind::kUnknown);

constexpr bool is_index(DType dtype) { return info_of(dtype).kind == DTypeKind::kIndex; }
constexpr bool is_floating(DType dtype) { return info_of(dtype).kind == DTypeKind::kFloating; }
/// One of a KV cache's 8-bit dtypes, which nothing else takes.
constexpr bool is_quantized(DType dtype) { return info_of(dtype).kind == DTypeKind::kQuantized; }
/// float16 or bfloat16.
constexpr bool is_half(DType dtype) { return is_floating(dtype) && size_of(dtype) == 2; }

/// What sums over a floating dtype are kept in.
constexpr DType sum_dtype(DType dtype) { return size_of(dtype) < 4 ? DType::kFloat32 : dtype; }

// Inner loops read an index that is not int32 as int64.
static_assert(std::ranges::count_if(kAllDTypes, is_index) == 2);

/// The finite numbers of a quantized dtype.
struct Bounds {
  double lowest;
  double highest;
};

constexpr Bounds bounds_of(DType dtype) {
  return dtype == DType::kInt8 ? Bounds{-128, 127} : Bounds{-448, 448};
}

/// For a dtype that a front end or a chooser should have kept away.
[[noreturn]] inline void unsupported(DType dtype) {
  throw std::logic_error("gatherops: a kernel met " + std::string(info_of(dtype).name) +
                         ", which it does not take");
}

}  // namespace gatherops
