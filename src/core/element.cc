#include "core/element.h"

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <limits>

#include "core/views.h"

namespace gatherops {
namespace {

constexpr int kHalfSign = 0x8000;

constexpr int infinity_bits(const DTypeInfo& format) {
  return (2 * format.exponent_bias + 1) << format.fraction_bits;
}

/// Subnormals share the exponent of the smallest normal number.
int exponent_of(const DTypeInfo& format, double value) {
  return value == 0 ? 1 - format.exponent_bias
                    : std::max(std::ilogb(value), 1 - format.exponent_bias);
}

double decode_half(const DTypeInfo& format, std::uint16_t bits) {
  const int magnitude = bits & ~kHalfSign;
  if (magnitude > infinity_bits(format)) return std::numeric_limits<double>::quiet_NaN();
  double result = std::numeric_limits<double>::infinity();
  if (magnitude < infinity_bits(format)) {
    const int biased = std::max(magnitude >> format.fraction_bits, 1);
    const int steps = magnitude - ((biased - 1) << format.fraction_bits);
    result = std::ldexp(steps, biased - format.exponent_bias - format.fraction_bits);
  }
  return (bits & kHalfSign) != 0 ? -result : result;
}

std::uint16_t encode_half(const DTypeInfo& format, double value) {
  if (std::isnan(value)) return kHalfSign - 1;
  int magnitude = infinity_bits(format);
  if (std::isfinite(value)) {
    const int exponent = exponent_of(format, value);
    const auto steps = static_cast<int>(
        std::nearbyint(std::ldexp(std::abs(value), format.fraction_bits - exponent)));
    // Adding lets a fraction that rounded up carry into the exponent.
    magnitude = std::min(((exponent + format.exponent_bias - 1) << format.fraction_bits) + steps,
                         magnitude);
  }
  return static_cast<std::uint16_t>(magnitude | (std::signbit(value) ? kHalfSign : 0));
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
      return decode_half(info_of(dtype), read<std::uint16_t>(address));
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
      return write(address, encode_half(info_of(dtype), value));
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

}  // namespace gatherops
