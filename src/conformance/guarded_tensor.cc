#include "conformance/guarded_tensor.h"

#include <algorithm>

#include "core/element.h"

namespace gatherops::conformance {
namespace {

constexpr Index kGuardBytes = 256;
constexpr std::byte kGuard{0xFF};

}  // namespace

GuardedTensor::GuardedTensor(DType dtype, const Dims& shape, Layout layout)
    : dtype_(dtype), shape_(shape), strides_(shape), origin_(kGuardBytes) {
  Index span = layout == Layout::kScattered ? 2 : 1;
  for (int step = 0; step < shape.size(); ++step) {
    const int axis = layout == Layout::kScattered ? step : shape.size() - 1 - step;
    const Index size = std::max<Index>(shape[axis], 1);
    strides_[axis] = span;
    if (layout == Layout::kMirrored && step > 0) {
      strides_[axis] = -span;
      origin_ += span * (size - 1) * size_of(dtype);
    }
    span = span * size + (layout == Layout::kPadded && step == 0 ? 1 : 0);
  }
  bytes_.assign(span * size_of(dtype) + 2 * kGuardBytes, kGuard);
}

std::vector<Index> GuardedTensor::element_offsets() const {
  std::vector<Index> offsets(element_count(shape_), origin_);
  std::size_t filled = 1;
  for (int axis = shape_.size() - 1; axis >= 0 && !offsets.empty(); --axis) {
    const std::size_t inner = filled;
    for (; filled < inner * shape_[axis]; ++filled) {
      offsets[filled] = offsets[filled - inner] + strides_[axis] * size_of(dtype_);
    }
  }
  return offsets;
}

void GuardedTensor::assign(std::span<const double> values) {
  auto value = values.begin();
  for (const Index offset : element_offsets()) store_element(dtype_, &bytes_[offset], *value++);
}

std::vector<double> GuardedTensor::values() const {
  std::vector<double> values;
  values.reserve(element_count(shape_));
  for (const Index offset : element_offsets()) {
    values.push_back(load_element(dtype_, &bytes_[offset]));
  }
  return values;
}

bool GuardedTensor::guards_intact() const {
  std::vector<std::byte> masked = bytes_;
  for (const Index offset : element_offsets())
    std::fill_n(&masked[offset], size_of(dtype_), kGuard);
  return std::ranges::all_of(masked, [](std::byte byte) { return byte == kGuard; });
}

}  // namespace gatherops::conformance
