#pragma once

#include "ops/sparse/map/call.h"
#include "simd/chooser.h"

namespace gatherops::sparse {

extern const simd::Chooser<MapProblem, FoundPairs> kCpuMap;
extern const simd::Chooser<OntoProblem, FoundPairs> kCpuMapOnto;
extern const simd::Chooser<FromPairsCall, std::optional<MapData>> kCpuFromPairs;

}  // namespace gatherops::sparse
