#include "ops/boxes/cuda/choose.h"

namespace gatherops::boxes {

constinit const cuda::Chooser<OverlapCall> kCudaOverlap{
    {GATHEROPS_CUDA_KERNEL(kCudaOverlap, box_overlap_cuda)},
};

constinit const cuda::Chooser<NmsCall, Tensor> kCudaNms{
    {GATHEROPS_CUDA_KERNEL(kCudaNms, nms_cuda)},
};

constinit const cuda::Chooser<ContainsCall> kCudaContains{
    {GATHEROPS_CUDA_KERNEL(kCudaContains, box_contains_cuda)},
};

}  // namespace gatherops::boxes
