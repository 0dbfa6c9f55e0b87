#pragma once

#include "ops/sparse/lookup/call.h"

namespace gatherops::sparse {

/// Uninitialised results for `count` distinct coordinates, from `make(dtype, shape)`.
template <class Make>
UniqueResult new_unique_result(const UniqueCall& call, Index count, const Tensor& inverse,
                               const Make& make) {
  return {
      {make(DType::kInt64, Dims{count}), inverse},
      make(call.coords.upper.dtype(), Dims{call.copies_coords ? count : 0, call.coords.columns()})};
}

/// To contiguous coordinates of the same dtype.
template <class Reader>
GATHEROPS_PORTABLE void copy_coordinate(const Reader& from, Index row, void* to, DType dtype,
                                        Index to_row) {
  for (Index c = 0; c < from.columns; ++c) {
    const Index element = to_row * from.columns + c;
    if (dtype == DType::kInt32) {
      static_cast<Row*>(to)[element] = static_cast<Row>(from.index(row, c));
    } else {
      static_cast<Index*>(to)[element] = from.index(row, c);
    }
  }
}

}  // namespace gatherops::sparse
