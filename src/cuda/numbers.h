#pragma once

// Elements of any floating dtype in a kernel: one at a time, or 16 bytes at a time.

#include <cmath>
#include <cstring>
#include <limits>
#include <type_traits>

#include "core/arithmetic.h"
#include "core/dtype.h"
#include "cuda/intrinsics.h"

namespace gatherops::cuda {

constexpr int kWarp = 32;

struct Half {
  std::uint16_t bits;
};

struct BFloat16 {
  std::uint16_t bits;
};

/// What arithmetic on a T is done in.
template <class T>
using Sum = std::conditional_t<std::is_same_v<T, double>, double, float>;

template <class T>
constexpr T kNaN = std::numeric_limits<T>::quiet_NaN();
template <class T>
constexpr T kInfinity = std::numeric_limits<T>::infinity();

/// Calls `body(T{})` with the element type of a floating dtype.
template <class Body>
void with_element_type(DType dtype, const Body& body) {
  switch (dtype) {
    case DType::kFloat32:
      return body(float{});
    case DType::kFloat16:
      return body(Half{});
    case DType::kBFloat16:
      return body(BFloat16{});
    case DType::kFloat64:
      return body(double{});
    case DType::kInt32:
    case DType::kInt64:
    case DType::kBool:
    case DType::kFloat8E4M3:
    case DType::kInt8:
      break;
  }
  unsupported(dtype);
}

/// The same for a dtype of 16 bits.
template <class Body>
void with_half_type(DType dtype, const Body& body) {
  with_element_type(dtype, [&]<class T>(T element) {
    if constexpr (sizeof(T) == 2) {
      body(element);
    } else {
      unsupported(dtype);
    }
  });
}

template <class To, class From>
GATHEROPS_DEVICE To bits_as(const From& from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(&to, &from, sizeof(To));
  return to;
}

GATHEROPS_DEVICE float widen(float value) { return value; }
GATHEROPS_DEVICE double widen(double value) { return value; }
GATHEROPS_DEVICE float widen(Half value) { return widen_half(value.bits); }
GATHEROPS_DEVICE float widen(BFloat16 value) {
  return bits_as<float>(std::uint32_t{value.bits} << 16);
}

/// Two 16-bit elements in a word.
template <class T>
GATHEROPS_DEVICE std::uint32_t narrow_pair(float low, float high) {
  return std::is_same_v<T, Half> ? narrow_halves(low, high) : narrow_bfloats(low, high);
}

template <class T>
GATHEROPS_DEVICE T narrow(Sum<T> value) {
  if constexpr (sizeof(T) == 2) {
    return {static_cast<std::uint16_t>(narrow_pair<T>(value, 0))};
  } else {
    return value;
  }
}

/// For a floating dtype that is known only at run time; or bool, which reads as 0 or 1.
template <class Real>
GATHEROPS_DEVICE Real load_number(const void* data, DType dtype, Index offset) {
  switch (dtype) {
    case DType::kFloat32:
      return static_cast<const float*>(data)[offset];
    case DType::kFloat16:
      return widen(static_cast<const Half*>(data)[offset]);
    case DType::kBFloat16:
      return widen(static_cast<const BFloat16*>(data)[offset]);
    case DType::kFloat64:
      return static_cast<Real>(static_cast<const double*>(data)[offset]);
    case DType::kBool:
      return static_cast<const std::uint8_t*>(data)[offset] != 0 ? 1 : 0;
    case DType::kInt32:
    case DType::kInt64:
    case DType::kFloat8E4M3:
    case DType::kInt8:
      break;
  }
  __builtin_unreachable();
}

/// To a floating dtype.
template <class Real>
GATHEROPS_DEVICE void store_number(void* data, DType dtype, Index offset, Real value) {
  const auto single = static_cast<float>(value);
  switch (dtype) {
    case DType::kFloat32:
      static_cast<float*>(data)[offset] = single;
      break;
    case DType::kFloat16:
      static_cast<Half*>(data)[offset] = narrow<Half>(single);
      break;
    case DType::kBFloat16:
      static_cast<BFloat16*>(data)[offset] = narrow<BFloat16>(single);
      break;
    case DType::kFloat64:
      static_cast<double*>(data)[offset] = value;
      break;
    case DType::kInt32:
    case DType::kInt64:
    case DType::kBool:
    case DType::kFloat8E4M3:
    case DType::kInt8:
      __builtin_unreachable();
  }
}

/// A pack is 16 bytes of elements, held as Words.
template <class T>
constexpr int kPack = 16 / sizeof(T);

template <class T>
using Values = std::array<Sum<T>, kPack<T>>;

template <class T>
GATHEROPS_DEVICE Values<T> unpack(const Words& words) {
  Values<T> values;
  GATHEROPS_UNROLL
  for (int i = 0; i < kPack<T>; ++i) {
    if constexpr (std::is_same_v<T, BFloat16>) {
      values[i] = bits_as<float>(i % 2 == 0 ? words[i / 2] << 16 : words[i / 2] & 0xFFFF0000U);
    } else if constexpr (std::is_same_v<T, Half>) {
      values[i] = widen_half(static_cast<std::uint16_t>(words[i / 2] >> (i % 2 * 16)));
    } else {
      values[i] = bits_as<Values<T>>(words)[i];
    }
  }
  return values;
}

template <class T>
GATHEROPS_DEVICE Words pack(const Values<T>& values) {
  if constexpr (sizeof(T) == 2) {
    return {narrow_pair<T>(values[0], values[1]), narrow_pair<T>(values[2], values[3]),
            narrow_pair<T>(values[4], values[5]), narrow_pair<T>(values[6], values[7])};
  } else {
    return bits_as<Words>(values);
  }
}

/// One access if kAligned. Otherwise it reads the first `count` elements one by one, and the rest
/// are zero: a kernel thus deals its work, and orders its sums, alike for any strides.
template <bool kAligned, class T>
GATHEROPS_DEVICE Words load_pack(const T* from, Index stride, Index count) {
  if constexpr (kAligned) {
    return load16(from);
  } else {
    std::array<T, kPack<T>> elements;
    GATHEROPS_UNROLL
    for (int i = 0; i < kPack<T>; ++i) elements[i] = i < count ? from[i * stride] : T{};
    return bits_as<Words>(elements);
  }
}

template <bool kAligned, class T>
GATHEROPS_DEVICE void store_pack(T* to, Index stride, Index count, const Words& words) {
  if constexpr (kAligned) {
    store16_global(to, words);
  } else {
    const auto elements = bits_as<std::array<T, kPack<T>>>(words);
    GATHEROPS_UNROLL
    for (int i = 0; i < kPack<T>; ++i) {
      if (i < count) to[i * stride] = elements[i];
    }
  }
}

/// Over each aligned run of `lanes` lanes, a power of two. Every lane gets the result.
template <class T>
GATHEROPS_DEVICE T sum_of_lanes(T value, int lanes = kWarp) {
  for (int step = 1; step < lanes; step *= 2) value += shuffle_xor(value, step);
  return value;
}

/// The sum of `own` over the warp's earlier lanes.
GATHEROPS_DEVICE int sum_of_earlier_lanes(int own) {
  const int lane = thread_index() % unsigned{kWarp};
  int sum = own;
  GATHEROPS_UNROLL
  for (int step = 1; step < kWarp; step *= 2) {
    const int earlier = cuda::shuffle(sum, lane - step);
    if (lane >= step) sum += earlier;
  }
  return sum - own;
}

/// Ignores NaN.
template <class T>
GATHEROPS_DEVICE T max_of_lanes(T value, int lanes = kWarp) {
  for (int step = 1; step < lanes; step *= 2) {
    const T other = shuffle_xor(value, step);
    if constexpr (std::is_integral_v<T>) {
      value = other > value ? other : value;
    } else {
      value = std::fmax(value, other);
    }
  }
  return value;
}

}  // namespace gatherops::cuda
