#include "ops/points/cuda/choose.h"

namespace gatherops::points {

constinit const cuda::Chooser<NeighbourCall> kCudaNeighbours{
    {GATHEROPS_CUDA_KERNEL(kCudaNeighbours, neighbours_cuda)},
};

constinit const cuda::Chooser<SampleCall> kCudaFarthest{
    {GATHEROPS_CUDA_KERNEL(kCudaFarthest, farthest_cuda)},
};

}  // namespace gatherops::points
