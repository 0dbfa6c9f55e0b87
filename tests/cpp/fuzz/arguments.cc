#include "arguments.h"

#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <limits>
#include <new>

#include "core/element.h"
#include "core/views.h"

namespace gatherops::fuzz {
namespace {

constexpr Index kMostElements = 1 << 14;
constexpr Index kLargest = std::numeric_limits<Index>::max();
constexpr double kInfinity = std::numeric_limits<double>::infinity();

/// Nothing if a size is negative, or the count is too large to allocate.
std::optional<Index> small_count(const Dims& shape) {
  bool empty = false;
  std::optional<Index> count = 1;
  for (const Index size : shape) {
    if (size < 0) return std::nullopt;
    empty = empty || size == 0;
    if (count) count = checked_mul_add(*count, size);
  }
  if (empty) return 0;
  return count && *count <= kMostElements ? count : std::nullopt;
}

}  // namespace

std::uint8_t Arguments::next() {
  if (bytes_.empty()) return 0;
  const std::uint8_t byte = bytes_.front();
  bytes_ = bytes_.subspan(1);
  return byte;
}

Index Arguments::size() {
  return spoils() ? pick<Index>({0, 0, Index{1} << 50})
                  : pick<Index>({1, 2, 3, 2, 1, 4, 5, 17, 40});
}

Index Arguments::integer(Index wanted) {
  if (!spoils()) return wanted;
  const auto nudged = static_cast<Index>(static_cast<std::uint64_t>(wanted) + below(5) - 2);
  return pick<Index>({nudged, 0, -1, (Index{1} << 31) - 1, Index{1} << 31, -(Index{1} << 31),
                      Index{1} << 32, Index{1} << 58, Index{1} << 62, kLargest, -kLargest - 1});
}

double Arguments::real(double wanted) {
  if (!spoils()) return wanted;
  return pick({0.0, -wanted, 1e-42, 3e38, -3e38, 1e300, kInfinity, -kInfinity,
               std::numeric_limits<double>::quiet_NaN()});
}

DType Arguments::floating() {
  return pick({DType::kFloat32, DType::kFloat16, DType::kBFloat16, DType::kFloat64});
}

Context Arguments::context() {
  static const std::vector<CpuBackend> backends = available_cpu_backends();
  return {.cpu_backend = backends[below(std::ssize(backends))]};
}

Dims Arguments::spoil_shape(Dims shape) {
  if (!spoils()) return shape;
  if (shape.size() == 0 || flag()) return flag() ? with_last(shape, size()) : Dims{};
  if (flag()) return without_last(shape);
  Index& axis = shape[static_cast<int>(below(shape.size()))];
  axis = pick<Index>({0, -1, axis / 2, axis % 64 + 1, kLargest});
  return shape;
}

MutableTensorView Arguments::allocate(DType dtype, const Dims& shape) {
  Dims strides = shape;
  const bool reversed = below(4) == 3;
  Index span = below(8) == 7 ? 2 : 1;
  Index origin = 0;
  for (int turn = 0; turn < shape.size(); ++turn) {
    const int axis = reversed ? turn : shape.size() - 1 - turn;
    const bool odd = spoils();
    if (shape[axis] == 1) {
      strides[axis] = integer(span);
    } else if (odd && flag()) {
      strides[axis] = 0;
    } else {
      strides[axis] = odd ? -span : span;
      origin += odd ? (shape[axis] - 1) * span : 0;
      span *= shape[axis];
    }
  }
  std::byte* const data = buffers_.emplace_back(span * size_of(dtype)).data();
  return {data + origin * size_of(dtype), dtype, shape, strides};
}

MutableTensorView Arguments::make(DType dtype, const Dims& wanted,
                                  const std::function<void(DType, std::byte*, Index)>& write) {
  if (!small_count(wanted)) throw TooLarge();
  if (spoils()) {
    if (!made_.empty() && flag()) return made_[below(std::ssize(made_))];
    dtype = pick({DType::kBool, DType::kInt32, DType::kInt64, floating()});
  }
  const Dims shape = spoil_shape(wanted);
  const Index count = small_count(shape).value_or(0);
  // A view that has no memory must be refused, or never be read.
  if (count == 0) return {nullptr, dtype, shape};
  const MutableTensorView view = made_.emplace_back(allocate(dtype, shape));
  for (Index i = 0; i < count; ++i) write(dtype, element_at(view, i), i);
  if (!spoils()) return view;
  if (flag())
    return {view.data(), dtype, shape, view.strides(), {.type = DeviceType::kCuda, .index = 99}};
  return {view.data(), dtype, shape, with_last(view.strides(), 1)};
}

MutableTensorView Arguments::tensor(DType dtype, const Dims& shape) {
  const Index special_at = below(64);
  const double special = real(0.5);
  return make(dtype, shape, [&](DType actual, std::byte* address, Index i) {
    const double value = static_cast<double>(i * 37 % 29) / 24 - 0.125;
    store_element(actual, address, i == special_at && is_floating(actual) ? special : value);
  });
}

MutableTensorView Arguments::indices(const Dims& shape,
                                     const std::function<Index(Index)>& value_at) {
  const DType wanted = flag() ? DType::kInt32 : DType::kInt64;
  const Index special_at = below(8);
  return make(wanted, shape, [&](DType actual, std::byte* address, Index i) {
    const Index value = i == special_at ? integer(value_at(i)) : value_at(i);
    if (!is_index(actual)) return store_element(actual, address, 1);
    std::memcpy(address, &value, size_of(actual));
  });
}

bool Arguments::attempt(const std::function<void()>& call) {
  const std::vector<std::vector<std::byte>> before = buffers_;
  try {
    call();
    return true;
  } catch (const Error& error) {
    if (buffers_ != before) {
      std::fprintf(stderr, "Something was written before this error: %s\n", error.what());
      std::abort();
    }
  } catch (const std::bad_alloc&) {  // NOLINT(bugprone-empty-catch): it is an allowed answer.
  }
  return false;
}

}  // namespace gatherops::fuzz
