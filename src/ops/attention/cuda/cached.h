#pragma once

// The elements of a KV cache, which may have 8 bits, and its scales.

#include "cuda/faults.h"
#include "cuda/views.h"
#include "ops/attention/call.h"

namespace gatherops::attend {

using namespace cuda;  // NOLINT(google-build-using-namespace)

struct DeviceScale {
  DeviceScale() = default;
  DeviceScale(const Scale& scale) : all(scale.all), each(scale.each), per_token(scale.per_token) {}

  /// NaN for a bad scale in a tensor, which the host has not read.
  template <class Real>
  [[nodiscard]] GATHEROPS_DEVICE Real of(Index kv_head, const Alarm& alarm) const {
    if (!each.present()) return static_cast<Real>(all);
    const Real scale = each.dtype == DType::kFloat32 ? *each.at<float>(kv_head)
                                                     : static_cast<Real>(*each.at<double>(kv_head));
    if (is_valid_scale(scale)) return scale;
    alarm.raise(Rule::kScale);
    return kNaN<Real>;
  }

  double all = 1;
  View<1> each;
  View<3> per_token;
};

/// As load_number.
template <class Real>
GATHEROPS_DEVICE Real load_cached(const void* data, DType dtype, Index offset) {
  if (dtype == DType::kInt8) return static_cast<const std::int8_t*>(data)[offset];
  if (dtype != DType::kFloat8E4M3) return load_number<Real>(data, dtype, offset);
  return widen_half(static_cast<std::uint16_t>(
      float8s_as_halves(static_cast<const std::uint8_t*>(data)[offset])));
}

/// As store_number, for a value within the dtype's bounds or NaN, which int8 takes as 0.
template <class Real>
GATHEROPS_DEVICE void store_cached(void* data, DType dtype, Index offset, Real value) {
  if (dtype == DType::kInt8) {
    static_cast<std::int8_t*>(data)[offset] =
        static_cast<std::int8_t>(std::isnan(value) ? 0 : std::rint(value));
  } else if (dtype == DType::kFloat8E4M3) {
    static_cast<std::uint8_t*>(data)[offset] = narrow_float8(static_cast<float>(value));
  } else {
    store_number(data, dtype, offset, value);
  }
}

/// Two 8-bit elements as two of the 16-bit T, which holds them exactly.
template <class T, DType kStored>
GATHEROPS_DEVICE std::uint32_t widen_two(std::uint16_t bits) {
  if constexpr (kStored == DType::kInt8) {
    // A byte at the end of 2^23's fraction adds its value, which spares the slow conversion unit.
    const auto number = [](std::uint32_t byte) {
      return bits_as<float>(0x4B000080U ^ byte) - (0x1p23F + 128);
    };
    return narrow_pair<T>(number(bits & 0xFF), number(bits >> 8));
  } else if constexpr (std::is_same_v<T, Half>) {
    return float8s_as_halves(bits);
  } else {
    const std::uint32_t halves = float8s_as_halves(bits);
    return narrow_pair<T>(widen_half(static_cast<std::uint16_t>(halves)),
                          widen_half(static_cast<std::uint16_t>(halves >> 16)));
  }
}

/// Likewise for the eight in two words.
template <class T, DType kStored>
GATHEROPS_DEVICE Words widen_eight(std::uint32_t first, std::uint32_t second) {
  const auto two = [](std::uint32_t bits) {
    return widen_two<T, kStored>(static_cast<std::uint16_t>(bits));
  };
  return {two(first), two(first >> 16), two(second), two(second >> 16)};
}

}  // namespace gatherops::attend
