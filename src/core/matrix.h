#pragma once

#include <cstddef>
#include <cstdint>

#include "core/element.h"

namespace gatherops {

/// A checked matrix on the CPU, one element at a time; a vector is one column. It has the members
/// of cuda::View, so that one template can read either. Kernels are trusted to write only outputs.
class Matrix {
 public:
  template <class Void>
  explicit Matrix(const BasicTensorView<Void>& view)
      : data_(const_cast<std::byte*>(static_cast<const std::byte*>(view.data()))),
        row_bytes_(step_in_bytes(view, 0)),
        column_bytes_(step_in_bytes(view, 1)),
        dtype_(view.dtype()) {}

  template <class T>
  [[nodiscard]] T* at(Index row, Index column = 0) const {
    return reinterpret_cast<T*>(data_ + row * row_bytes_ + column * column_bytes_);
  }

  template <class Real>
  [[nodiscard]] Real get(Index row, Index column = 0) const {
    if (dtype_ == DType::kFloat32) return *at<float>(row, column);
    return static_cast<Real>(load_element(dtype_, at<std::byte>(row, column)));
  }

  void set(double value, Index row, Index column = 0) const {
    if (dtype_ == DType::kFloat32) {
      *at<float>(row, column) = static_cast<float>(value);
    } else {
      store_element(dtype_, at<std::byte>(row, column), value);
    }
  }

  /// Of an int32 or int64 matrix.
  [[nodiscard]] Index index(Index row, Index column = 0) const {
    return dtype_ == DType::kInt32 ? *at<std::int32_t>(row, column) : *at<Index>(row, column);
  }

 private:
  /// The strides of an empty tensor, or of an axis of one, are arbitrary.
  static Index step_in_bytes(const TensorView& view, int axis) {
    const bool moves = axis < view.rank() && !view.empty() && view.shape()[axis] > 1;
    return moves ? view.strides()[axis] * size_of(view.dtype()) : 0;
  }

  std::byte* data_;
  Index row_bytes_;
  Index column_bytes_;
  DType dtype_;
};

/// Calls `body(number, value)` for the elements in some rows of an int32 or int64 matrix. They are
/// numbered in row-major order.
template <class Body>
void for_each_index(const TensorView& matrix, Range rows, const Body& body) {
  const auto visit = [&]<class T>(const T* data) {
    const Index width = matrix.shape()[1];
    const Index row_stride = matrix.strides()[0];
    const Index column_stride = matrix.strides()[1];
    if (width == 1) {
      for (Index row = rows.begin; row < rows.end; ++row) body(row, Index{data[row * row_stride]});
      return;
    }
    for (Index row = rows.begin; row < rows.end; ++row) {
      for (Index c = 0; c < width; ++c)
        body(row * width + c, Index{data[row * row_stride + c * column_stride]});
    }
  };
  matrix.dtype() == DType::kInt32 ? visit(static_cast<const std::int32_t*>(matrix.data()))
                                  : visit(static_cast<const Index*>(matrix.data()));
}

}  // namespace gatherops
