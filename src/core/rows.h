#pragma once

#include <cstddef>
#include <cstring>

#include "core/arithmetic.h"
#include "gatherops/tensor.h"

namespace gatherops {

/// A matrix inside a tensor. `Byte` is std::byte, const or not.
template <class Byte>
struct BasicRows {
  Byte* data;
  DType dtype;
  Index row_bytes;  ///< From one row to the next.
  Index columns;
  const Index* column_bytes;  ///< Each column's offset in its row; null if rows are contiguous.

  [[nodiscard]] Byte* at(Index row, Index column) const {
    return data + row * row_bytes +
           (column_bytes != nullptr ? column_bytes[column] : column * size_of(dtype));
  }

  [[nodiscard]] BasicRows from_row(Index first) const {
    return {data + first * row_bytes, dtype, row_bytes, columns, column_bytes};
  }

  [[nodiscard]] BasicRows column_range(Index first, Index count) const {
    if (column_bytes != nullptr) return {data, dtype, row_bytes, count, column_bytes + first};
    return {at(0, first), dtype, row_bytes, count, nullptr};
  }
};

/// Copies `columns` of one row between matrices of one dtype, bit for bit.
inline void copy_columns(const BasicRows<const std::byte>& from, const BasicRows<std::byte>& to,
                         Index row, Range columns) {
  if (columns.empty()) return;
  const Index size = size_of(from.dtype);
  if (from.column_bytes == nullptr && to.column_bytes == nullptr) {
    std::memcpy(to.at(row, columns.begin), from.at(row, columns.begin), columns.size() * size);
    return;
  }
  for (Index c = columns.begin; c < columns.end; ++c)
    std::memcpy(to.at(row, c), from.at(row, c), size);
}

using Rows = BasicRows<const std::byte>;
using MutableRows = BasicRows<std::byte>;

}  // namespace gatherops
