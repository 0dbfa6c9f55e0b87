#pragma once

#include "cuda/chooser.h"
#include "ops/sparse/voxelize/call.h"

namespace gatherops::sparse {

extern const cuda::Chooser<VoxelCall, Voxels> kCudaVoxelize;

}  // namespace gatherops::sparse
