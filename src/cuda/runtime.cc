#include <cuda_runtime.h>

#include <limits>

#include "core/text.h"
#include "cuda/runtime.h"
#include "cuda/status.h"

namespace gatherops::cuda {
namespace {

cudaStream_t handle(void* stream) { return static_cast<cudaStream_t>(stream); }

}  // namespace

std::string architectures() {
  std::string names;
  for (const int number : {__CUDA_ARCH_LIST__}) {
    names += concat(names.empty() ? "" : ", ", "sm_", number / 10);
  }
  return names;
}

std::optional<std::string> refusal(int device) {
  int major = 0;
  int minor = 0;
  cudaError_t status = cudaDeviceGetAttribute(&major, cudaDevAttrComputeCapabilityMajor, device);
  if (status == cudaSuccess) {
    status = cudaDeviceGetAttribute(&minor, cudaDevAttrComputeCapabilityMinor, device);
  }
  if (status != cudaSuccess) {
    (void)cudaGetLastError();
    return concat(cudaGetErrorString(status), "; this build needs a card and a driver for CUDA ",
                  CUDART_VERSION / 1000, ", or else tensors on the CPU");
  }
  for (const int number : {__CUDA_ARCH_LIST__}) {
    if (100 * major + 10 * minor >= number) return std::nullopt;
  }
  return concat("the card is sm_", major, minor, " and this build is for ", architectures(),
                major >= 8 ? "; rebuild with that number in CUDAARCHS"
                           : "; use a card from sm_80 on, or move the tensors to the CPU");
}

int select_device(int device) {
  int previous = 0;
  check(cudaGetDevice(&previous), "asking for the device");
  check(cudaSetDevice(device), "selecting the device");
  return previous;
}

void* allocate(std::size_t bytes, void* stream) {
  void* data = nullptr;
  if (bytes > 0) check(cudaMallocAsync(&data, bytes, handle(stream)), "allocating");
  return data;
}

void release(void* data, int device, std::optional<void*> stream) noexcept {
  if (data == nullptr) return;
  if (stream) {
    (void)cudaFreeAsync(data, handle(*stream));
  } else {
    int current = device;
    (void)cudaGetDevice(&current);
    (void)cudaSetDevice(device);
    (void)cudaDeviceSynchronize();  // cudaFree does not wait when memory came from a pool.
    (void)cudaFree(data);
    (void)cudaSetDevice(current);
  }
}

void fill(void* data, int byte, std::size_t bytes, void* stream) {
  if (bytes > 0) check(cudaMemsetAsync(data, byte, bytes, handle(stream)), "filling memory");
}

void copy_and_wait(void* to, const void* from, std::size_t bytes, void* stream) {
  if (bytes > 0)
    check(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, handle(stream)), "copying");
  check(cudaStreamSynchronize(handle(stream)), "waiting for the stream");
}

void launch(const Launch& launch) {
  constexpr std::size_t kSharedWithoutAsking = 48 * 1024;
  const auto* const kernel = reinterpret_cast<const void*>(launch.kernel);
  if (launch.blocks > std::numeric_limits<int>::max()) {
    check(cudaErrorInvalidConfiguration, "launching 2^31 blocks or more");
  }
  if (launch.shared_bytes > kSharedWithoutAsking) {
    check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                               static_cast<int>(launch.shared_bytes)),
          "asking for shared memory");
  }
  void* argument = const_cast<void*>(launch.argument);
  check(cudaLaunchKernel(kernel, dim3(static_cast<unsigned>(launch.blocks)), dim3(launch.threads),
                         &argument, launch.shared_bytes, handle(launch.stream)),
        "launching a kernel");
}

}  // namespace gatherops::cuda
