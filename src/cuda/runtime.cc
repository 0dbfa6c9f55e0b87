#include "cuda/runtime.h"

#include <cuda_runtime_api.h>

#include <array>
#include <atomic>
#include <exception>
#include <limits>

#include "core/text.h"
#include "cuda/probe.h"
#include "cuda/status.h"

namespace gatherops::cuda {
namespace {

cudaStream_t handle(void* stream) { return static_cast<cudaStream_t>(stream); }

/// Linking the driver would keep the library from loading without one.
template <class Function>
Function* from_driver(const char* name) {
  void* function = nullptr;
#if CUDART_VERSION >= 12050
  cudaError_t status = cudaGetDriverEntryPointByVersion(name, &function, 12000, cudaEnableDefault);
#else
  cudaError_t status = cudaGetDriverEntryPoint(name, &function, cudaEnableDefault);
#endif
  if (status == cudaSuccess && function == nullptr) status = cudaErrorSymbolNotFound;
  check(status, "opening the driver");
  return reinterpret_cast<Function*>(function);
}

/// The thread's current context. Unlike the runtime's current device, it can be none.
struct Contexts {
  int (*get)(void**) = from_driver<int(void**)>("cuCtxGetCurrent");
  int (*set)(void*) = from_driver<int(void*)>("cuCtxSetCurrent");
};

const Contexts& contexts() {
  static const Contexts functions;
  return functions;
}

int current_device() {
  int device = 0;
  check(cudaGetDevice(&device), "asking for the device");
  return device;
}

int attribute(cudaDeviceAttr which, int device) {
  int value = 0;
  check(cudaDeviceGetAttribute(&value, which, device), "asking about the card");
  return value;
}

/// Some virtual GPUs have none.
bool has_memory_pools(int device) {
  return attribute(cudaDevAttrMemoryPoolsSupported, device) != 0;
}

bool is_capturing_here(void* stream) {
  cudaStreamCaptureStatus status = cudaStreamCaptureStatusNone;
  check(cudaStreamIsCapturing(handle(stream), &status), "asking about graph capture");
  return status != cudaStreamCaptureStatusNone;
}

std::string version_name(int version) { return concat(version / 1000, ".", version % 1000 / 10); }

std::string why_no_start(cudaError_t status) {
  int driver = 0;
  (void)cudaDriverGetVersion(&driver);
  if (driver == 0) return "no NVIDIA driver was found; install one, or use the CPU";
  if (status != cudaErrorInsufficientDriver) {
    return concat("CUDA reports: ", cudaGetErrorString(status), "; see nvidia-smi, or use the CPU");
  }
  return concat("the driver is for CUDA ", version_name(driver), ", and gatherops was built with ",
                version_name(CUDART_VERSION), "; update the driver, or build again with CUDA_HOME ",
                "set to a toolkit that is no newer than it");
}

std::string why_no_kernel(cudaError_t status, int architecture) {
  const std::string mismatch =
      concat("the card is sm_", architecture, ", and gatherops was built for ", architectures());
  const std::string rebuild = concat("build again with CUDAARCHS=", architecture);
  switch (status) {
    case cudaErrorNoKernelImageForDevice:
    case cudaErrorInvalidDeviceFunction:
      return concat(mismatch, "; ", rebuild);
    case cudaErrorUnsupportedPtxVersion:
    case cudaErrorJitCompilerNotFound:
    case cudaErrorJitCompilationDisabled:
      return concat(mismatch,
                    ", whose PTX this driver does not compile; update the driver to CUDA ",
                    version_name(CUDART_VERSION), ", or ", rebuild);
    default:
      fail(status, "loading a kernel");  // It may pass, as a lack of memory does.
  }
}

}  // namespace

std::optional<std::string> refusal(int device) {
  // Every call asks.
  static std::array<std::atomic<bool>, 128> works;
  const bool remembered = device >= 0 && device < std::ssize(works);
  if (remembered && works[device]) return std::nullopt;

  int major = 0;
  int minor = 0;
  cudaError_t status = cudaDeviceGetAttribute(&major, cudaDevAttrComputeCapabilityMajor, device);
  if (status == cudaSuccess) {
    status = cudaDeviceGetAttribute(&minor, cudaDevAttrComputeCapabilityMinor, device);
  }
  if (status != cudaSuccess) {
    (void)cudaGetLastError();
    return why_no_start(status);
  }
  if (major < 8) {
    return concat("the card is sm_", major, minor, "; use a card from sm_80 on, or the CPU");
  }
  const DeviceScope scope(device);
  cudaFuncAttributes attributes{};
  status = cudaFuncGetAttributes(&attributes, probe_kernel());
  if (status != cudaSuccess) {
    (void)cudaGetLastError();
    return why_no_kernel(status, 10 * major + minor);
  }
  if (remembered) works[device] = true;
  return std::nullopt;
}

bool has_supported_card() {
  int count = 0;
  if (cudaGetDeviceCount(&count) != cudaSuccess) {
    (void)cudaGetLastError();
    return false;
  }
  for (int device = 0; device < count; ++device) {
    if (attribute(cudaDevAttrComputeCapabilityMajor, device) >= 8) return true;
  }
  return false;
}

Capabilities capabilities(int device) {
  // Every call asks.
  thread_local std::array<Capabilities, 128> known{};
  const bool remembered = device >= 0 && device < std::ssize(known);
  Capabilities card = remembered ? known[device] : Capabilities{};
  if (card.architecture != 0) return card;
  card = {.architecture = 10 * attribute(cudaDevAttrComputeCapabilityMajor, device) +
                          attribute(cudaDevAttrComputeCapabilityMinor, device),
          .shared_bytes = attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin, device),
          .processors = attribute(cudaDevAttrMultiProcessorCount, device)};
  if (remembered) known[device] = card;
  return card;
}

bool is_capturing(int device, void* stream) {
  const DeviceScope scope(device);
  return is_capturing_here(stream);
}

std::optional<void*> DeviceScope::enter(int device) {
  void* context = nullptr;
  if (contexts().get(&context) == 0 && context != nullptr && current_device() == device) {
    return std::nullopt;
  }
  check(cudaSetDevice(device), "selecting the device");
  return context;
}

// cudaSetDevice would create a context on device 0 for a thread that had none.
// NOLINTNEXTLINE(bugprone-exception-escape): enter() has already opened the driver.
void DeviceScope::leave(void* context) noexcept { (void)contexts().set(context); }

void* allocate(std::size_t bytes, void* stream) {
  void* data = nullptr;
  if (bytes == 0) return data;
  check(has_memory_pools(current_device()) ? cudaMallocAsync(&data, bytes, handle(stream))
                                           : cudaMalloc(&data, bytes),
        "allocating");
  return data;
}

void release(void* data, int device, std::optional<void*> stream) noexcept {
  if (data == nullptr) return;
  try {
    const DeviceScope scope(device);
    if (stream && has_memory_pools(device)) {
      (void)cudaFreeAsync(data, handle(*stream));
    } else {
      (void)cudaDeviceSynchronize();  // cudaFree does not wait when memory came from a pool.
      (void)cudaFree(data);
    }
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): CUDA has shut down.
  }
}

void fill(void* data, int byte, std::size_t bytes, void* stream) {
  if (bytes > 0) check(cudaMemsetAsync(data, byte, bytes, handle(stream)), "filling memory");
}

void copy_and_wait(void* to, const void* from, std::size_t bytes, void* stream) {
  if (is_capturing_here(stream)) {
    throw std::runtime_error(
        "gatherops: this call waits for the device, so a CUDA graph cannot capture it");
  }
  if (bytes > 0)
    check(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, handle(stream)), "copying");
  check(cudaStreamSynchronize(handle(stream)), "waiting for the stream");
}

void* map_host_page(void* page, std::size_t bytes) {
  cudaStreamCaptureMode mode = cudaStreamCaptureModeRelaxed;
  check(cudaThreadExchangeStreamCaptureMode(&mode), "relaxing the capture mode");
  const cudaError_t status = cudaHostRegister(page, bytes, cudaHostRegisterMapped);
  (void)cudaThreadExchangeStreamCaptureMode(&mode);
  check(status, "mapping host memory");
  cudaPointerAttributes attributes{};
  check(cudaPointerGetAttributes(&attributes, page), "asking for mapped memory's address");
  return attributes.devicePointer;
}

void launch(const Launch& launch) {
  constexpr std::size_t kSharedWithoutAsking = std::size_t{48} << 10;
  if (launch.blocks > std::numeric_limits<int>::max()) {
    check(cudaErrorInvalidConfiguration, "launching 2^31 blocks or more");
  }
  if (launch.shared_bytes > kSharedWithoutAsking) {
    // All that there is, or another thread's smaller launch could take the allowance away.
    check(cudaFuncSetAttribute(launch.kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                               capabilities(current_device()).shared_bytes),
          "asking for shared memory");
  }
  void* argument = const_cast<void*>(launch.argument);
  check(
      cudaLaunchKernel(launch.kernel, dim3(static_cast<unsigned>(launch.blocks)),
                       dim3(launch.threads), &argument, launch.shared_bytes, handle(launch.stream)),
      "launching a kernel");
}

}  // namespace gatherops::cuda
