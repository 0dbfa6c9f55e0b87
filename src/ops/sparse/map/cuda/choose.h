#pragma once

#include "cuda/chooser.h"
#include "ops/sparse/map/call.h"

namespace gatherops::sparse {

extern const cuda::Chooser<MapCall, FoundPairs> kCudaMap;
extern const cuda::Chooser<OntoCall, FoundPairs> kCudaMapOnto;
extern const cuda::Chooser<FromPairsCall, std::optional<MapData>> kCudaFromPairs;

/// map_hash numbers a sample's cells in this many bits. Once it has seen the batch indices, it
/// leaves those that do not fit in the rest to map_cuda.
constexpr int kMaxHashedCellBits = 44;
FoundPairs map_cuda(cuda::Queue& queue, const MapCall& call, const Config& config);

}  // namespace gatherops::sparse
