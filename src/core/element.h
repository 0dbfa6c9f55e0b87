#pragma once

#include <cstddef>
#include <vector>

#include "core/arithmetic.h"
#include "core/dtype.h"
#include "core/rows.h"
#include "gatherops/tensor.h"

// One element at a time, for references and index tables. Shares no code with the SIMD
// conversions, so each checks the other.

namespace gatherops {

double load_element(DType dtype, const std::byte* address);

/// Floating and quantized dtypes round once, to nearest even. The quantized ones saturate, and int8
/// takes NaN as 0.
void store_element(DType dtype, std::byte* address, double value);

inline double get(const Rows& rows, Index row, Index column) {
  return load_element(rows.dtype, rows.at(row, column));
}

inline void set(const MutableRows& rows, Index row, Index column, double value) {
  store_element(rows.dtype, rows.at(row, column), value);
}

/// The element `offset` elements from the start of an int32 or int64 tensor.
Index load_index(const TensorView& tensor, Index offset);

/// All the elements of an int32 or int64 tensor, in row-major order.
std::vector<Index> load_indices(const TensorView& tensor);

/// All the elements of a floating tensor, in row-major order.
std::vector<double> load_numbers(const TensorView& tensor);

/// The gap between neighbouring numbers of a floating dtype near a finite `value`.
double ulp_at(DType dtype, double value);

}  // namespace gatherops
