#pragma once

#include "core/new_tensor.h"
#include "cuda/for_each.h"
#include "ops/sparse/map_data.h"

namespace gatherops::sparse {

/// The order of a side whose positions are its rows.
inline Tensor rows_in_order(const cuda::Queue& queue, Index rows) {
  Tensor order = queue.result(DType::kInt32, {rows});
  auto* const to = data_of<Row>(order);
  cuda::for_each(queue, rows, [=] __device__(Index row) { to[row] = static_cast<Row>(row); });
  return order;
}

}  // namespace gatherops::sparse
