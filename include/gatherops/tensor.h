#pragma once

#include <array>
#include <concepts>
#include <cstddef>
#include <cstdint>
#include <initializer_list>
#include <memory>
#include <span>
#include <string_view>
#include <type_traits>
#include <utility>

#pragma GCC visibility push(default)
namespace gatherops {

enum class DType : std::uint8_t {
  kFloat32,
  kFloat16,
  kBFloat16,
  kFloat64,
  kInt32,
  kInt64,
  kBool,
  kFloat8E4M3,  ///< PyTorch's float8_e4m3fn. This and kInt8 are only for KV caches.
  kInt8,
};

/// Bytes per element.
[[nodiscard]] constexpr std::int64_t size_of(DType dtype) noexcept {
  switch (dtype) {
    case DType::kBool:
    case DType::kFloat8E4M3:
    case DType::kInt8:
      return 1;
    case DType::kFloat16:
    case DType::kBFloat16:
      return 2;
    case DType::kFloat32:
    case DType::kInt32:
      return 4;
    case DType::kFloat64:
    case DType::kInt64:
      return 8;
  }
  return 1;  // No operator takes it.
}

/// PyTorch's name for the dtype, such as "bfloat16".
[[nodiscard]] std::string_view name_of(DType dtype) noexcept;

/// The C++ types that have a DType. For 8- and 16-bit numbers, give a view the DType itself.
template <class T>
concept Element = std::same_as<T, bool> || std::same_as<T, float> || std::same_as<T, double> ||
                  (std::signed_integral<T> && (sizeof(T) == 4 || sizeof(T) == 8));

template <Element T>
inline constexpr DType kDTypeOf =
    std::is_same_v<T, bool>       ? DType::kBool
    : std::is_floating_point_v<T> ? (sizeof(T) == 4 ? DType::kFloat32 : DType::kFloat64)
                                  : (sizeof(T) == 4 ? DType::kInt32 : DType::kInt64);

enum class DeviceType : std::uint8_t { kCpu, kCuda };

struct Device {
  DeviceType type = DeviceType::kCpu;
  int index = 0;

  friend bool operator==(const Device&, const Device&) = default;
};

/// A shape or a list of strides, held by value.
class Dims {
 public:
  static constexpr int kMaxRank = 8;

  Dims() = default;
  /// Throws Error for more than kMaxRank values.
  explicit Dims(std::span<const std::int64_t> values);
  Dims(std::initializer_list<std::int64_t> values)
      : Dims(std::span<const std::int64_t>(values.begin(), values.size())) {}

  [[nodiscard]] int size() const noexcept { return size_; }
  [[nodiscard]] const std::int64_t* begin() const noexcept { return values_.data(); }
  [[nodiscard]] const std::int64_t* end() const noexcept { return values_.data() + size_; }
  std::int64_t operator[](int axis) const noexcept { return values_[axis]; }
  std::int64_t& operator[](int axis) noexcept { return values_[axis]; }

  friend bool operator==(const Dims&, const Dims&) = default;

 private:
  std::array<std::int64_t, kMaxRank> values_{};
  int size_ = 0;
};

/// Row-major strides, in elements.
[[nodiscard]] Dims contiguous_strides(const Dims& shape) noexcept;

/// A borrowed, strided view. Strides count elements and may be zero or negative.
///
///     TensorView value(data, {batch, pixels, heads, channels});
///     TensorView half(bits, DType::kFloat16, {rows, columns}, {row_stride, 1});
template <class Void>
class BasicTensorView {
 public:
  BasicTensorView(Void* data, DType dtype, const Dims& shape, const Dims& strides,
                  Device device = {})
      : data_(data), shape_(shape), strides_(strides), device_(device), dtype_(dtype) {}

  BasicTensorView(Void* data, DType dtype, const Dims& shape)
      : BasicTensorView(data, dtype, shape, contiguous_strides(shape)) {}

  template <class T>
    requires Element<std::remove_const_t<T>> && std::convertible_to<T*, Void*>
  BasicTensorView(T* data, const Dims& shape, const Dims& strides, Device device = {})
      : BasicTensorView(data, kDTypeOf<std::remove_const_t<T>>, shape, strides, device) {}

  template <class T>
    requires Element<std::remove_const_t<T>> && std::convertible_to<T*, Void*>
  BasicTensorView(T* data, const Dims& shape)
      : BasicTensorView(data, shape, contiguous_strides(shape)) {}

  /// A mutable view serves wherever a read-only one does.
  template <class Other>
    requires(std::is_const_v<Void> && !std::is_const_v<Other>)
  BasicTensorView(const BasicTensorView<Other>& other)
      : BasicTensorView(other.data(), other.dtype(), other.shape(), other.strides(),
                        other.device()) {}

  [[nodiscard]] Void* data() const noexcept { return data_; }
  [[nodiscard]] DType dtype() const noexcept { return dtype_; }
  [[nodiscard]] Device device() const noexcept { return device_; }
  [[nodiscard]] int rank() const noexcept { return shape_.size(); }
  [[nodiscard]] const Dims& shape() const noexcept { return shape_; }
  [[nodiscard]] const Dims& strides() const noexcept { return strides_; }

  [[nodiscard]] bool empty() const noexcept {
    bool any_zero = false;
    for (const std::int64_t size : shape_) any_zero |= size == 0;
    return any_zero;
  }

 private:
  Void* data_;
  Dims shape_;
  Dims strides_;
  Device device_;
  DType dtype_;
};

using TensorView = BasicTensorView<const void>;
using MutableTensorView = BasicTensorView<void>;

/// A view that keeps its memory alive: a result whose size depends on the data. Copies share it.
class Tensor : public MutableTensorView {
 public:
  Tensor(const MutableTensorView& view, std::shared_ptr<void> owner)
      : MutableTensorView(view), owner_(std::move(owner)) {}

  [[nodiscard]] const std::shared_ptr<void>& owner() const noexcept { return owner_; }

 private:
  std::shared_ptr<void> owner_;
};

}  // namespace gatherops
#pragma GCC visibility pop
