#include "ops/sparse/pool/cuda/choose.h"

namespace gatherops::sparse {

constinit const cuda::Chooser<PoolCall> kCudaPool{
    {GATHEROPS_CUDA_KERNEL(kCudaPool, pool_cuda)},
};

constinit const cuda::Chooser<PoolGradientCall> kCudaPoolGradient{
    {GATHEROPS_CUDA_KERNEL(kCudaPoolGradient, pool_gradient_cuda)},
};

}  // namespace gatherops::sparse
