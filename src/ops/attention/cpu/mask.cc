#include "ops/attention/cpu/mask.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>
#include <limits>

#include "core/dtype.h"

namespace gatherops::attend {
namespace {

constexpr float kMasked = -std::numeric_limits<float>::infinity();

/// Calls `visit(i, bias)` for each key, in loops that the compiler can vectorise when the row is
/// contiguous.
template <class Visit>
void for_each_bias(const Rows& row, Range keys, const Visit& visit) {
  const Index count = keys.size();
  const auto sweep = [&]<class T>(T element, const auto& bias_of) {
    const std::byte* const first = row.at(0, keys.begin);
    const auto at = [&](Index i, const std::byte* address) {
      std::memcpy(&element, address, sizeof(T));
      visit(i, bias_of(element));
    };
    if (row.column_bytes == nullptr) {
      for (Index i = 0; i < count; ++i) at(i, first + i * sizeof(T));
    } else {
      for (Index i = 0; i < count; ++i) at(i, row.at(0, keys.begin + i));
    }
  };
  switch (row.dtype) {
    case DType::kBool:
      return sweep(std::uint8_t{}, [](std::uint8_t keep) {
        return std::bit_cast<float>(keep != 0 ? 0U : std::bit_cast<std::uint32_t>(kMasked));
      });
    case DType::kFloat32:
      return sweep(float{}, [](float bias) { return bias; });
    case DType::kBFloat16:
      return sweep(std::uint16_t{},
                   [](std::uint32_t bits) { return std::bit_cast<float>(bits << 16); });
    case DType::kFloat16:
      return sweep(std::uint16_t{}, [](std::uint32_t bits) {
        // Multiplying moves the exponent to float32's bias; inf and NaN then need theirs filled.
        const auto scaled =
            std::bit_cast<std::uint32_t>(std::bit_cast<float>((bits & 0x7FFF) << 13) * 0x1p112F);
        const std::uint32_t special = (bits & 0x7C00) == 0x7C00 ? 0x7F800000 : 0;
        return std::bit_cast<float>(scaled | special | (bits & 0x8000) << 16);
      });
    case DType::kFloat64:
      return sweep(double{}, [](double bias) {
        // A finite bias must stay finite, or it would mask its key.
        constexpr double kMost = std::numeric_limits<float>::max();
        return static_cast<float>(std::isfinite(bias) ? std::clamp(bias, -kMost, kMost) : bias);
      });
    case DType::kInt32:
    case DType::kInt64:
    case DType::kFloat8E4M3:
    case DType::kInt8:
      break;
  }
  unsupported(row.dtype);
}

}  // namespace

MaskEffect effect_of(const Rows& mask_row, Range keys) {
  if (mask_row.dtype == DType::kBool && mask_row.column_bytes == nullptr) {
    const auto* const keep = reinterpret_cast<const std::uint8_t*>(mask_row.at(0, keys.begin));
    std::uint8_t least = 1;
    std::uint8_t most = 0;
    for (Index i = 0; i < keys.size(); ++i) {
      least = std::min(least, keep[i]);
      most = std::max(most, keep[i]);
    }
    return {.keeps_some = most != 0, .changes_some = least == 0};
  }
  int kept = 0;
  int changed = 0;
  for_each_bias(mask_row, keys, [&](Index /*i*/, float bias) {
    kept |= static_cast<int>(bias != kMasked);
    changed |= static_cast<int>(bias != 0);
  });
  return {.keeps_some = kept != 0, .changes_some = changed != 0};
}

void read_bias(const Rows& mask_row, Range keys, float* bias) {
  for_each_bias(mask_row, keys, [&](Index i, float value) { bias[i] = value; });
}

}  // namespace gatherops::attend
