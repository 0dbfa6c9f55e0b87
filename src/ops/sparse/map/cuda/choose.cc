#include "ops/sparse/map/cuda/choose.h"

#include <algorithm>
#include <span>

#include "core/views.h"

namespace gatherops::sparse {
namespace {

using cuda::Capabilities;

bool can_be_hashed(const MapCall& call, const Capabilities& /*card*/) {
  const MapProblem& problem = call.problem;
  double cells = 1;
  for (const Axis& axis : std::span(problem.axes).subspan(1, problem.columns - 1)) {
    const Index cube = hashed_cube_side(problem.columns - 1);
    const Index padded = axis.bounded ? axis.in_size + 2 * axis.padding : cube;
    const Index widest = std::max({axis.stride, axis.dilation, axis.padding, axis.reach()});
    if (padded >= Index{1} << 30 || widest >= (axis.bounded ? Index{1} << 30 : cube / 8))
      return false;
    cells *= static_cast<double>(padded);
  }
  return !problem.transposed && problem.rows() > 0 && element_count(problem.kernel_size) <= 1024 &&
         problem.rows() * std::max<Index>(problem.most_pairs_each(), 3) < Index{1} << 29 &&
         cells <= static_cast<double>(Index{1} << kMaxHashedCellBits);
}

}  // namespace

constinit const cuda::Chooser<MapCall, FoundPairs> kCudaMap{
    {GATHEROPS_CUDA_KERNEL(kCudaMap, map_hash), .supports = can_be_hashed},
    {GATHEROPS_CUDA_KERNEL(kCudaMap, map_cuda)},
};

constinit const cuda::Chooser<OntoCall, FoundPairs> kCudaMapOnto{
    {GATHEROPS_CUDA_KERNEL(kCudaMapOnto, map_onto_cuda)},
};

constinit const cuda::Chooser<FromPairsCall, std::optional<MapData>> kCudaFromPairs{
    {GATHEROPS_CUDA_KERNEL(kCudaFromPairs, from_pairs_cuda)},
};

}  // namespace gatherops::sparse
