#include "core/text.h"
#include "cuda/probe.h"
#include "cuda/runtime.h"

namespace gatherops::cuda {
namespace {

__global__ void idle_kernel() {}

}  // namespace

const void* probe_kernel() { return reinterpret_cast<const void*>(idle_kernel); }

std::string architectures() {
  std::string names;
  for (const int number : {__CUDA_ARCH_LIST__}) {
    names += concat(names.empty() ? "" : ", ", "sm_", number / 10);
  }
  return names;
}

}  // namespace gatherops::cuda
