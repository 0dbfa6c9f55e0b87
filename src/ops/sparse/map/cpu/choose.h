#pragma once

#include "ops/sparse/map/call.h"
#include "simd/chooser.h"

namespace gatherops::sparse {

extern const simd::Chooser<MapProblem, FoundPairs> kCpuMap;
extern const simd::Chooser<OntoProblem, FoundPairs> kCpuMapOnto;
extern const simd::Chooser<FromPairsCall, std::optional<MapData>> kCpuFromPairs;

/// These need no keys, so a GPU's maps come here too when theirs do not fit.
FoundPairs map_wide(const Context& context, const MapProblem& problem, const Config& config);
FoundPairs map_onto_wide(const Context& context, const OntoProblem& problem, const Config& config);

}  // namespace gatherops::sparse
