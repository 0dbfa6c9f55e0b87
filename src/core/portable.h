#pragma once

/// For a function that the CPU's code and the CUDA kernels share.
#ifdef __CUDACC__
#define GATHEROPS_PORTABLE __device__ __forceinline__
#else
#define GATHEROPS_PORTABLE inline
#endif
