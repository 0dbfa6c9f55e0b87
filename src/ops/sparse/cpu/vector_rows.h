#pragma once

#include "core/rows.h"
#include "simd/chooser.h"

namespace gatherops::sparse {

inline bool suits_vectors(const Rows& matrix, Index rows) {
  return simd::is_vector_dtype(matrix.dtype) && rows > 0 && matrix.columns > 0;
}

}  // namespace gatherops::sparse
