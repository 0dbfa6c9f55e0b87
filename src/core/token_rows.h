#pragma once

#include <cstddef>
#include <type_traits>

#include "core/head_rows.h"
#include "core/views.h"

namespace gatherops {

/// A checked [..., rows, columns] tensor seen as one matrix for each position of its leading axes.
template <class Byte>
class BasicTokenRows {
 public:
  using View = std::conditional_t<std::is_const_v<Byte>, TensorView, MutableTensorView>;

  /// With `row_axes` 0, the tensor is [..., columns] and each matrix has one row.
  explicit BasicTokenRows(const View& view, int row_axes = 1)
      : view_(view), leading_axes_(view.rank() - 1 - row_axes), first_(first_matrix()) {}

  [[nodiscard]] BasicRows<Byte> token(Index flat) const {
    BasicRows<Byte> rows = first_.from(0, 0, 0);
    if (!view_.empty())
      rows.data += leading_offset(view_, leading_axes_, flat) * size_of(rows.dtype);
    return rows;
  }

  [[nodiscard]] Index rows() const { return has_rows() ? view_.shape()[leading_axes_] : 1; }
  [[nodiscard]] Index columns() const { return view_.shape()[view_.rank() - 1]; }
  [[nodiscard]] DType dtype() const { return view_.dtype(); }

 private:
  [[nodiscard]] bool has_rows() const { return leading_axes_ + 2 == view_.rank(); }

  [[nodiscard]] View first_matrix() const {
    const Dims& strides = view_.strides();
    return {view_.data(),
            view_.dtype(),
            {view_.empty() ? 0 : 1, rows(), 1, columns()},
            {0, has_rows() ? strides[leading_axes_] : 0, 0, strides[view_.rank() - 1]}};
  }

  View view_;
  int leading_axes_;
  BasicHeadRows<Byte> first_;
};

/// A matrix or a vector as Rows, with the column offsets that those point to.
template <class Byte>
class BasicTensorRows : public BasicRows<Byte> {
 public:
  explicit BasicTensorRows(const BasicTokenRows<Byte>::View& view)
      : BasicRows<Byte>{}, layout_(view, view.rank() - 1) {
    BasicRows<Byte>::operator=(layout_.token(0));
  }
  BasicTensorRows(const BasicTensorRows&) = delete;
  BasicTensorRows& operator=(const BasicTensorRows&) = delete;

 private:
  BasicTokenRows<Byte> layout_;
};

using TensorRows = BasicTensorRows<const std::byte>;
using MutableTensorRows = BasicTensorRows<std::byte>;
using TokenRows = BasicTokenRows<const std::byte>;
using MutableTokenRows = BasicTokenRows<std::byte>;

}  // namespace gatherops
