#pragma once

#include <cstddef>
#include <type_traits>
#include <vector>

#include "core/arithmetic.h"
#include "core/rows.h"
#include "gatherops/tensor.h"

namespace gatherops {

/// A checked [batch, rows, heads, ...] tensor seen as one matrix for each head of each sample. The
/// trailing axes, flattened, are the columns.
template <class Byte>
class BasicHeadRows {
 public:
  using View = std::conditional_t<std::is_const_v<Byte>, TensorView, MutableTensorView>;

  explicit BasicHeadRows(const View& view)
      : data_(static_cast<Byte*>(view.data())), dtype_(view.dtype()), heads_(view.shape()[2]) {
    for (int axis = kFirstColumnAxis; axis < view.rank(); ++axis) columns_ *= view.shape()[axis];
    // The strides of an empty tensor, or of an axis of one, are arbitrary.
    if (view.empty()) return;
    const auto bytes = [&](int axis) {
      return view.shape()[axis] > 1 ? view.strides()[axis] * size_of(dtype_) : 0;
    };
    batch_bytes_ = bytes(0);
    row_bytes_ = bytes(1);
    head_bytes_ = bytes(2);
    if (has_contiguous_columns(view)) return;

    column_bytes_.reserve(columns_);
    column_bytes_.push_back(0);
    for (int axis = view.rank() - 1; axis >= kFirstColumnAxis; --axis) {
      const std::size_t inner = column_bytes_.size();
      for (std::size_t i = 0; i < inner * (view.shape()[axis] - 1); ++i) {
        column_bytes_.push_back(column_bytes_[i] + bytes(axis));
      }
    }
  }

  /// `index` is sample * heads + head.
  [[nodiscard]] BasicRows<Byte> head(Index index) const {
    return from(index / heads_, 0, index % heads_);
  }

  /// One head of one sample, from `row` on.
  [[nodiscard]] BasicRows<Byte> from(Index sample, Index row, Index head) const {
    return {.data = data_ + sample * batch_bytes_ + row * row_bytes_ + head * head_bytes_,
            .dtype = dtype_,
            .row_bytes = row_bytes_,
            .columns = columns_,
            .column_bytes = contiguous_columns() ? nullptr : column_bytes_.data()};
  }

  [[nodiscard]] Index row_bytes() const { return row_bytes_; }
  [[nodiscard]] Index head_bytes() const { return head_bytes_; }
  [[nodiscard]] DType dtype() const { return dtype_; }
  [[nodiscard]] bool contiguous_columns() const { return column_bytes_.empty(); }

 private:
  static constexpr int kFirstColumnAxis = 3;

  static bool has_contiguous_columns(const View& view) {
    Index expected = 1;
    for (int axis = view.rank() - 1; axis >= kFirstColumnAxis; --axis) {
      if (view.shape()[axis] > 1 && view.strides()[axis] != expected) return false;
      expected *= view.shape()[axis];
    }
    return true;
  }

  Byte* data_;
  DType dtype_;
  Index heads_;
  Index columns_ = 1;
  Index batch_bytes_ = 0;
  Index row_bytes_ = 0;
  Index head_bytes_ = 0;
  std::vector<Index> column_bytes_;
};

using HeadRows = BasicHeadRows<const std::byte>;
using MutableHeadRows = BasicHeadRows<std::byte>;

}  // namespace gatherops
