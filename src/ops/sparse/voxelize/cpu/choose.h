#pragma once

#include "ops/sparse/voxelize/call.h"
#include "simd/chooser.h"

namespace gatherops::sparse {

extern const simd::Chooser<VoxelProblem, Voxels> kCpuVoxelize;

}  // namespace gatherops::sparse
