// The front end of KernelMap::tiled.

#include "ops/sparse/tiles.h"

#include "frontend/dispatcher.h"
#include "ops/sparse/conv/cuda/choose.h"
#include "ops/sparse/map_checks.h"

namespace gatherops::sparse {

std::optional<Tensor> tiles_of(const Context& context, const KernelMap& map, bool of_outputs) {
  Checker check("KernelMap.tiled");
  const MapData& data = check_map(check, context, map);
  const Side& side = of_outputs ? data.outputs : data.inputs;
  const Pairs pairs = pairs_towards(check, data, side);
  if (side.tiles || !check.on_gpu() || !can_be_tiled(pairs)) return side.tiles;
  return Dispatcher(check, context).run(kCudaTiles, {pairs, data.kernel_size});
}

KernelMap KernelMap::tiled(const Context& context) const {
  MapData data = *data_;
  data.inputs.tiles = tiles_of(context, *this, false);
  data.outputs.tiles = tiles_of(context, *this, true);
  return MapData::wrap(std::move(data));
}

}  // namespace gatherops::sparse
