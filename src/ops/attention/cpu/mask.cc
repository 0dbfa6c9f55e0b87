#include "ops/attention/cpu/mask.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>
#include <limits>
#include <utility>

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

MaskSurvey::MaskSurvey(Range keys) : keys_(keys) {
  std::fill_n(kept_.begin(), keys.size(), 0);
  std::fill_n(changed_.begin(), keys.size(), 0);
}

bool MaskSurvey::add(const Rows& mask_row) {
  const Index count = keys_.size();
  std::uint8_t* const kept = kept_.data();
  std::uint8_t* const changed = changed_.data();
  if (mask_row.dtype == DType::kBool && mask_row.column_bytes == nullptr) {
    const auto* const keep = reinterpret_cast<const std::uint8_t*>(mask_row.at(0, keys_.begin));
    for (Index i = 0; i < count; ++i) {
      const std::uint8_t keeps = keep[i];
      kept[i] |= keeps;
      changed[i] |= static_cast<std::uint8_t>(keeps == 0);
    }
  } else {
    for_each_bias(mask_row, keys_, [kept, changed](Index i, float bias) {
      kept[i] |= static_cast<std::uint8_t>(bias != kMasked);
      changed[i] |= static_cast<std::uint8_t>(bias != 0);
    });
  }
  // A dense bias shows in its first row. Applying a mask that changes nothing does no harm.
  const bool is_dense = std::exchange(is_first_row_, false) &&
                        std::memchr(kept, 0, count) == nullptr &&
                        std::memchr(changed, 1, count) != nullptr;
  if (is_dense) std::fill_n(changed, count, 1);
  return !is_dense;
}

MaskSurvey::Finding MaskSurvey::within(Range keys) const {
  const auto has_any = [&](const std::array<std::uint8_t, kMostKeys>& flags) {
    std::uint8_t any = 0;
    for (Index key = keys.begin; key < keys.end; ++key) any |= flags[key - keys_.begin];
    return any != 0;
  };
  if (!has_any(kept_)) return {.kept = {0, 0}, .changes_some = false};
  while (kept_[keys.begin - keys_.begin] == 0) ++keys.begin;
  while (kept_[keys.end - 1 - keys_.begin] == 0) --keys.end;
  return {.kept = keys, .changes_some = has_any(changed_)};
}

void read_bias(const Rows& mask_row, Range keys, float* bias) {
  for_each_bias(mask_row, keys, [&](Index i, float value) { bias[i] = value; });
}

}  // namespace gatherops::attend
