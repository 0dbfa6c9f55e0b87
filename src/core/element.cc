#include "core/element.h"

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <limits>

#include "core/views.h"

namespace gatherops {
namespace {

// The analyzer cannot tell that only small floats come here.
// NOLINTBEGIN(clang-analyzer-core.BitwiseShift)

/// The bits of a float of 8 or 16 bits. Of those, only float8_e4m3fn has no infinity.
struct SmallFloat {
  explicit SmallFloat(DType dtype)
      : format(info_of(dtype)),
        sign(size_of(dtype) == 1 ? 0x80 : 0x8000),
        overflow(dtype == DType::kFloat8E4M3
                     ? sign - 1
                     : (2 * format.exponent_bias + 1) << format.fraction_bits) {}

  DTypeInfo format;
  int sign;      ///< One less is NaN.
  int overflow;  ///< The first magnitude that is not finite.
};

/// Subnormals share the exponent of the smallest normal number.
int exponent_of(const DTypeInfo& format, double value) {
  return value == 0 ? 1 - format.exponent_bias
                    : std::max(std::ilogb(value), 1 - format.exponent_bias);
}

double decode_small(DType dtype, int bits) {
  const auto [format, sign, overflow] = SmallFloat(dtype);
  const int magnitude = bits & ~sign;
  if (magnitude > overflow || magnitude == sign - 1)
    return std::numeric_limits<double>::quiet_NaN();
  double result = std::numeric_limits<double>::infinity();
  if (magnitude < overflow) {
    const int biased = std::max(magnitude >> format.fraction_bits, 1);
    const int steps = magnitude - ((biased - 1) << format.fraction_bits);
    result = std::ldexp(steps, biased - format.exponent_bias - format.fraction_bits);
  }
  return (bits & sign) != 0 ? -result : result;
}

int encode_small(DType dtype, double value) {
  const auto [format, sign, overflow] = SmallFloat(dtype);
  if (std::isnan(value)) return sign - 1;
  int magnitude = overflow;
  if (std::isfinite(value)) {
    const int exponent = exponent_of(format, value);
    const auto steps = static_cast<int>(
        std::nearbyint(std::ldexp(std::abs(value), format.fraction_bits - exponent)));
    // Adding lets a fraction that rounded up carry into the exponent.
    magnitude = std::min(((exponent + format.exponent_bias - 1) << format.fraction_bits) + steps,
                         magnitude);
  }
  return magnitude | (std::signbit(value) ? sign : 0);
}

template <class T>
T read(const std::byte* address) {
  T value{};
  std::memcpy(&value, address, sizeof(T));
  return value;
}

template <class T>
void write(std::byte* address, T value) {
  std::memcpy(address, &value, sizeof(T));
}

/// NaN stays NaN.
double saturated(DType dtype, double value) {
  return std::clamp(value, bounds_of(dtype).lowest, bounds_of(dtype).highest);
}

}  // namespace

double load_element(DType dtype, const std::byte* address) {
  switch (dtype) {
    case DType::kFloat32:
      return read<float>(address);
    case DType::kFloat64:
      return read<double>(address);
    case DType::kBool:
      return *address != std::byte{0} ? 1 : 0;
    case DType::kInt32:
      return read<std::int32_t>(address);
    case DType::kInt64:
      return static_cast<double>(read<std::int64_t>(address));
    case DType::kFloat16:
    case DType::kBFloat16:
      return decode_small(dtype, read<std::uint16_t>(address));
    case DType::kFloat8E4M3:
      return decode_small(dtype, read<std::uint8_t>(address));
    case DType::kInt8:
      return read<std::int8_t>(address);
  }
  unsupported(dtype);
}

void store_element(DType dtype, std::byte* address, double value) {
  switch (dtype) {
    case DType::kFloat32:
      return write(address, static_cast<float>(value));
    case DType::kFloat64:
      return write(address, value);
    case DType::kBool:
      return write(address, value != 0);
    case DType::kInt32:
      return write(address, static_cast<std::int32_t>(value));
    case DType::kInt64:
      return write(address, static_cast<std::int64_t>(value));
    case DType::kFloat16:
    case DType::kBFloat16:
      return write(address, static_cast<std::uint16_t>(encode_small(dtype, value)));
    case DType::kFloat8E4M3:
      return write(address,
                   static_cast<std::uint8_t>(encode_small(dtype, saturated(dtype, value))));
    case DType::kInt8:
      return write(address, static_cast<std::int8_t>(
                                std::isnan(value) ? 0 : std::nearbyint(saturated(dtype, value))));
  }
  unsupported(dtype);
}

Index load_index(const TensorView& tensor, Index offset) {
  const auto* address =
      static_cast<const std::byte*>(tensor.data()) + offset * size_of(tensor.dtype());
  return tensor.dtype() == DType::kInt32 ? read<std::int32_t>(address)
                                         : read<std::int64_t>(address);
}

std::vector<Index> load_indices(const TensorView& tensor) {
  std::vector<Index> values(element_count(tensor.shape()));
  for (Index i = 0; i < std::ssize(values); ++i) {
    values[i] = load_index(tensor, leading_offset(tensor, tensor.rank(), i));
  }
  return values;
}

std::vector<double> load_numbers(const TensorView& tensor) {
  std::vector<double> values(element_count(tensor.shape()));
  for (Index i = 0; i < std::ssize(values); ++i) {
    values[i] = load_element(tensor.dtype(), element_at(tensor, i));
  }
  return values;
}

double ulp_at(DType dtype, double value) {
  const DTypeInfo format = info_of(dtype);
  return std::ldexp(1.0, exponent_of(format, value) - format.fraction_bits);
}

// NOLINTEND(clang-analyzer-core.BitwiseShift)

}  // namespace gatherops
