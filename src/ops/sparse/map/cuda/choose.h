#pragma once

#include "cuda/chooser.h"
#include "ops/sparse/map/call.h"

namespace gatherops::sparse {

extern const cuda::Chooser<MapCall, FoundPairs> kCudaMap;
extern const cuda::Chooser<OntoCall, FoundPairs> kCudaMapOnto;
extern const cuda::Chooser<FromPairsCall, std::optional<MapData>> kCudaFromPairs;

/// map_hash numbers a sample's cells in this many bits. It takes an unbounded grid for the largest
/// cube of them about the origin, and leaves coordinates that turn out not to fit to map_cuda.
constexpr int kMaxHashedCellBits = 48;
constexpr Index hashed_cube_side(int axes) {
  return Index{1} << std::min(kMaxHashedCellBits / axes, 29);
}
FoundPairs map_cuda(cuda::Queue& queue, const MapCall& call, const Config& config);

}  // namespace gatherops::sparse
