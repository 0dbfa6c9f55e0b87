#include "ops/sparse/voxelize/cpu/choose.h"

namespace gatherops::sparse {

constinit const simd::Chooser<VoxelProblem, Voxels> kCpuVoxelize{
    {GATHEROPS_KERNEL(kCpuVoxelize, voxelize_hash), .runs_on = simd::has_vectors},
    {GATHEROPS_KERNEL(kCpuVoxelize, voxelize_reference)},
};

}  // namespace gatherops::sparse
