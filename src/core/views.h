#pragma once

#include <algorithm>
#include <array>
#include <span>

#include "core/arithmetic.h"
#include "gatherops/tensor.h"

// Other views of the same memory. Ranks must have been checked.

namespace gatherops {

inline Dims without_last(const Dims& dims, int count = 1) {
  return Dims(std::span(dims.begin(), dims.end() - count));
}

inline Dims with_inserted(const Dims& dims, int axis, Index value) {
  std::array<Index, Dims::kMaxRank + 1> values{};
  std::copy(dims.begin(), dims.begin() + axis, values.begin());
  values[axis] = value;
  std::copy(dims.begin() + axis, dims.end(), values.begin() + axis + 1);
  return Dims(std::span<const Index>(values.data(), dims.size() + 1));
}

inline Dims with_last(const Dims& dims, Index value) {
  return with_inserted(dims, dims.size(), value);
}

template <class Void>
BasicTensorView<Void> with_unit_axis(const BasicTensorView<Void>& view, int axis) {
  return {view.data(), view.dtype(), with_inserted(view.shape(), axis, 1),
          with_inserted(view.strides(), axis, 0), view.device()};
}

template <class Void>
BasicTensorView<Void> as_one_sample(const BasicTensorView<Void>& view) {
  return with_unit_axis(view, 0);
}

template <class Void>
BasicTensorView<Void> transposed(const BasicTensorView<Void>& view, int a, int b) {
  Dims shape = view.shape();
  Dims strides = view.strides();
  std::swap(shape[a], shape[b]);
  std::swap(strides[a], strides[b]);
  return {view.data(), view.dtype(), shape, strides, view.device()};
}

/// One of `parts` equal runs of the last axis.
template <class Void>
BasicTensorView<Void> part_of_last(const BasicTensorView<Void>& view, Index part, Index parts) {
  using Byte = std::conditional_t<std::is_const_v<Void>, const std::byte, std::byte>;
  const int last = view.rank() - 1;
  Dims shape = view.shape();
  shape[last] /= parts;
  const Index offset = view.empty() ? 0 : part * shape[last] * view.strides()[last];
  return {static_cast<Void*>(static_cast<Byte*>(view.data()) + offset * size_of(view.dtype())),
          view.dtype(), shape, view.strides(), view.device()};
}

inline Index element_count(const Dims& shape) {
  Index count = 1;
  for (const Index size : shape) count *= size;
  return count;
}

/// The offset, in elements, of position `flat` among the first `axes` axes in row-major order.
template <class Void>
Index leading_offset(const BasicTensorView<Void>& view, int axes, Index flat) {
  Index offset = 0;
  for (int axis = axes - 1; axis > 0; --axis) {
    offset += flat % view.shape()[axis] * view.strides()[axis];
    flat /= view.shape()[axis];
  }
  return axes > 0 ? offset + flat * view.strides()[0] : 0;
}

/// The address of the element that is number `flat` in row-major order.
template <class Void>
auto* element_at(const BasicTensorView<Void>& view, Index flat) {
  using Byte = std::conditional_t<std::is_const_v<Void>, const std::byte, std::byte>;
  return static_cast<Byte*>(view.data()) +
         leading_offset(view, view.rank(), flat) * size_of(view.dtype());
}

}  // namespace gatherops
