#pragma once

#include "cuda/chooser.h"
#include "ops/points/call.h"

namespace gatherops::points {

extern const cuda::Chooser<NeighbourCall> kCudaNeighbours;
extern const cuda::Chooser<SampleCall> kCudaFarthest;

}  // namespace gatherops::points
