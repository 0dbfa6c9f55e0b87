#include "gatherops/map_tensors.h"

#include "frontend/checker.h"
#include "ops/sparse/map_data.h"

namespace gatherops::sparse {

MapTensors tensors_of(const KernelMap& map) {
  const MapData& data = MapData::of(map);
  return {data.tap_starts,    data.inputs.order, data.inputs.own,   data.inputs.other,
          data.outputs.order, data.outputs.own,  data.outputs.other};
}

KernelMap map_of(const MapTensors& tensors, const Dims& kernel_size) {
  const auto at = [&](int i) {
    const TensorView& view = tensors[i];
    if (view.rank() != 1) Checker("map_of").fail("kmap must hold vectors, got ", view.shape());
    return Tensor(
        {const_cast<void*>(view.data()), view.dtype(), view.shape(), view.strides(), view.device()},
        nullptr);
  };
  const Tensor starts = at(0);
  return MapData::wrap(
      {.kernel_size = kernel_size.size() > 0 ? kernel_size : Dims{starts.shape()[0] - 1},
       .tap_starts = starts,
       .inputs = {at(1), at(2), at(3)},
       .outputs = {at(4), at(5), at(6)},
       .trusted = false});
}

}  // namespace gatherops::sparse
