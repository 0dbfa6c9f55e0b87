#include "ops/sparse/voxelize/cuda/choose.h"

namespace gatherops::sparse {

constinit const cuda::Chooser<VoxelCall, Voxels> kCudaVoxelize{
    {GATHEROPS_CUDA_KERNEL(kCudaVoxelize, voxelize_cuda)},
};

}  // namespace gatherops::sparse
