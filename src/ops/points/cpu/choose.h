#pragma once

#include "ops/points/call.h"
#include "simd/chooser.h"

namespace gatherops::points {

extern const simd::Chooser<NeighbourCall> kCpuNeighbours;
extern const simd::Chooser<SampleCall> kCpuFarthest;

}  // namespace gatherops::points
