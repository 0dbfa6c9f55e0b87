#include "ops/sparse/lookup/cuda/choose.h"

namespace gatherops::sparse {

constinit const cuda::Chooser<FindCall> kCudaFind{
    {GATHEROPS_CUDA_KERNEL(kCudaFind, find_cuda)},
};

constinit const cuda::Chooser<UniqueCall, UniqueResult> kCudaUnique{
    {GATHEROPS_CUDA_KERNEL(kCudaUnique, unique_cuda)},
};

constinit const cuda::Chooser<GatherCall> kCudaGather{
    {GATHEROPS_CUDA_KERNEL(kCudaGather, gather_cuda)},
};

constinit const cuda::Chooser<ScatterCall> kCudaScatter{
    {GATHEROPS_CUDA_KERNEL(kCudaScatter, scatter_cuda)},
};

}  // namespace gatherops::sparse
