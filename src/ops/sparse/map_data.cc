#include "ops/sparse/map_data.h"

#include <numeric>

#include "core/new_tensor.h"

namespace gatherops::sparse {

Tensor rows_in_order(const Context& context, Index rows) {
  Tensor order = new_tensor(context, DType::kInt32, {rows});
  std::iota(data_of<Row>(order), data_of<Row>(order) + rows, 0);
  return order;
}

std::optional<TensorView> KernelMap::out_coords() const { return data_->outputs.coords; }
const Dims& KernelMap::out_shape() const { return data_->outputs.shape; }
const Dims& KernelMap::kernel_size() const { return data_->kernel_size; }
std::int64_t KernelMap::num_in() const { return data_->inputs.rows(); }
std::int64_t KernelMap::num_out() const { return data_->outputs.rows(); }
std::int64_t KernelMap::num_pairs() const { return data_->outputs.own.shape()[0]; }

KernelMap KernelMap::inverse() const {
  MapData swapped = *data_;
  std::swap(swapped.inputs, swapped.outputs);
  return MapData::wrap(std::move(swapped));
}

}  // namespace gatherops::sparse
