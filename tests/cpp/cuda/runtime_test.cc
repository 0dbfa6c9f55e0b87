// The real src/cuda/runtime.cc, on a model of CUDA's runtime that has cards and drivers of any age.

#include <cuda_runtime_api.h>
#include <gtest/gtest.h>

#include <array>
#include <set>
#include <string>
#include <string_view>
#include <vector>

#include "cuda/probe.h"
#include "cuda/runtime.h"

namespace {

struct Machine {
  int driver = CUDART_VERSION;
  cudaError_t start = cudaSuccess;
  int architecture = 90;
  cudaError_t load = cudaSuccess;
  cudaError_t launch = cudaSuccess;
  bool has_pools = true;
  bool capturing = false;

  int device = 0;
  void* context = nullptr;
  std::set<int> contexts{};
  std::vector<std::string> calls{};
};

Machine machine;
std::array<char, 64> context_handles;

cudaError_t note(const char* call) {
  machine.calls.emplace_back(call);
  return cudaSuccess;
}

int get_context(void** context) {
  *context = machine.context;
  return 0;
}

int set_context(void* context) {
  machine.context = context;
  if (context != nullptr)
    machine.device = static_cast<int>(static_cast<char*>(context) - context_handles.data());
  return 0;
}

cudaError_t entry_point(std::string_view name, void** function) {
  *function = name == "cuCtxGetCurrent" ? reinterpret_cast<void*>(get_context)
                                        : reinterpret_cast<void*>(set_context);
  return cudaSuccess;
}

}  // namespace

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name,readability-named-parameter)
#if CUDART_VERSION >= 12050
cudaError_t cudaGetDriverEntryPointByVersion(const char* name, void** function, unsigned,
                                             unsigned long long, cudaDriverEntryPointQueryResult*) {
  return entry_point(name, function);
}
#else
cudaError_t cudaGetDriverEntryPoint(const char* name, void** function, unsigned long long,
                                    cudaDriverEntryPointQueryResult*) {
  return entry_point(name, function);
}
#endif
cudaError_t cudaDriverGetVersion(int* version) {
  *version = machine.driver;
  return cudaSuccess;
}
cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int) {
  if (attribute == cudaDevAttrComputeCapabilityMajor) *value = machine.architecture / 10;
  if (attribute == cudaDevAttrComputeCapabilityMinor) *value = machine.architecture % 10;
  if (attribute == cudaDevAttrMemoryPoolsSupported) *value = static_cast<int>(machine.has_pools);
  if (attribute == cudaDevAttrMaxSharedMemoryPerBlockOptin) *value = 99 << 10;
  return machine.start;
}
cudaError_t cudaGetDevice(int* device) {
  *device = machine.device;
  return cudaSuccess;
}
cudaError_t cudaGetDeviceCount(int* count) {
  *count = 1;
  return machine.start;
}
cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode*) {
  return note("swap mode");
}
cudaError_t cudaHostRegister(void*, std::size_t, unsigned) { return note("register"); }
cudaError_t cudaPointerGetAttributes(cudaPointerAttributes* attributes, const void*) {
  attributes->devicePointer = &machine;
  return cudaSuccess;
}
cudaError_t cudaSetDevice(int device) {
  machine.contexts.insert(device);
  set_context(&context_handles.at(device));
  return note("set device");
}
cudaError_t cudaStreamIsCapturing(cudaStream_t, cudaStreamCaptureStatus* status) {
  *status = machine.capturing ? cudaStreamCaptureStatusActive : cudaStreamCaptureStatusNone;
  return cudaSuccess;
}
cudaError_t cudaMalloc(void** data, std::size_t) {
  *data = &machine;
  return note("malloc");
}
cudaError_t cudaMallocAsync(void** data, std::size_t, cudaStream_t) {
  *data = &machine;
  return note("malloc async");
}
cudaError_t cudaFree(void*) { return note("free"); }
cudaError_t cudaFreeAsync(void*, cudaStream_t) { return note("free async"); }
cudaError_t cudaDeviceSynchronize() { return note("wait"); }
cudaError_t cudaStreamSynchronize(cudaStream_t) { return note("wait"); }
cudaError_t cudaMemsetAsync(void*, int, std::size_t, cudaStream_t) { return note("fill"); }
cudaError_t cudaMemcpyAsync(void*, const void*, std::size_t, cudaMemcpyKind, cudaStream_t) {
  return note("copy");
}
cudaError_t cudaFuncGetAttributes(cudaFuncAttributes*, const void*) { return machine.load; }
cudaError_t cudaFuncSetAttribute(const void*, cudaFuncAttribute, int) { return cudaSuccess; }
cudaError_t cudaLaunchKernel(const void*, dim3, dim3, void**, std::size_t, cudaStream_t) {
  return machine.launch;
}
cudaError_t cudaGetLastError() { return cudaSuccess; }
const char* cudaGetErrorString(cudaError_t) { return "an error"; }
// NOLINTEND(readability-inconsistent-declaration-parameter-name,readability-named-parameter)

namespace gatherops::cuda {

const void* probe_kernel() { return &machine; }
std::string architectures() { return "sm_80, sm_90"; }  // NOLINT(modernize-use-string-view)

namespace {

using Calls = std::vector<std::string>;

testing::AssertionResult says(const std::string& text, std::string_view cause,
                              std::string_view remedy) {
  const bool both = text.find(cause) != std::string::npos && text.find(remedy) != std::string::npos;
  return testing::AssertionResult(both) << text;
}

class CudaRuntime : public testing::Test {
 protected:
  void SetUp() override { machine = {}; }

  /// Each time of another device, as one that works is remembered.
  static std::string refusal_on(const Machine& given) {
    static int device = 0;
    machine = given;
    return refusal(++device).value_or("none");
  }
};

TEST_F(CudaRuntime, EachCardHasItsOwnCapabilities) {
  machine.architecture = 86;
  EXPECT_EQ(capabilities(0).architecture, 86);
  machine.architecture = 120;
  EXPECT_EQ(capabilities(1).architecture, 120);
  EXPECT_EQ(capabilities(0).architecture, 86);
  EXPECT_EQ(capabilities(0).shared_bytes, 99 << 10);
}

TEST_F(CudaRuntime, ARefusalGivesTheCauseAndTheRemedy) {
  EXPECT_EQ(refusal_on({}), "none");
  EXPECT_EQ(refusal_on({.architecture = 120}), "none");
  EXPECT_TRUE(says(refusal_on({.driver = 0, .start = cudaErrorInsufficientDriver}),
                   "no NVIDIA driver", "install one"));
  EXPECT_TRUE(says(refusal_on({.driver = 11080, .start = cudaErrorInsufficientDriver}),
                   "driver is for CUDA 11.8", "CUDA_HOME"));
  EXPECT_TRUE(says(refusal_on({.start = cudaErrorNoDevice}), "an error", "nvidia-smi"));
  EXPECT_TRUE(says(refusal_on({.architecture = 75}), "sm_75", "from sm_80"));
  EXPECT_TRUE(says(refusal_on({.architecture = 120, .load = cudaErrorNoKernelImageForDevice}),
                   "built for sm_80, sm_90", "CUDAARCHS=120"));
  EXPECT_TRUE(says(refusal_on({.architecture = 100, .load = cudaErrorUnsupportedPtxVersion}), "PTX",
                   "update the driver"));
  EXPECT_THROW(refusal_on({.load = cudaErrorMemoryAllocation}), OutOfMemory);
}

TEST_F(CudaRuntime, LookingForASupportedCardCreatesNoContext) {
  EXPECT_TRUE(has_supported_card());
  EXPECT_TRUE(machine.contexts.empty());
  machine = {.architecture = 75};
  EXPECT_FALSE(has_supported_card());
  machine = {.start = cudaErrorInsufficientDriver};
  EXPECT_FALSE(has_supported_card());
}

TEST_F(CudaRuntime, AMappedPageMayHaveAnotherAddressOnTheDevice) {
  EXPECT_EQ(map_host_page(context_handles.data(), 1), &machine);
  EXPECT_EQ(machine.calls, (Calls{"swap mode", "register", "swap mode"}));
}

TEST_F(CudaRuntime, AFreshThreadGetsNoContextOnAnotherDevice) {
  {
    const DeviceScope scope(1);
    EXPECT_EQ(machine.device, 1);
  }
  EXPECT_EQ(machine.contexts, std::set{1});
  EXPECT_EQ(machine.context, nullptr);
}

TEST_F(CudaRuntime, TheDeviceIsSetOnlyWhenItDiffersAndIsRestored) {
  cudaSetDevice(2);
  machine.calls.clear();
  {
    const DeviceScope same(2);
  }
  EXPECT_EQ(machine.calls, Calls{});
  {
    const DeviceScope other(1);
  }
  EXPECT_EQ(machine.calls, Calls{"set device"});
  EXPECT_EQ(machine.device, 2);
}

TEST_F(CudaRuntime, ACardWithoutMemoryPoolsStillAllocates) {
  cudaSetDevice(0);
  machine.calls.clear();
  release(allocate(4, nullptr), 0, nullptr);
  machine.has_pools = false;
  release(allocate(4, nullptr), 0, nullptr);
  EXPECT_EQ(machine.calls, (Calls{"malloc async", "free async", "malloc", "wait", "free"}));
}

TEST_F(CudaRuntime, AWaitDuringACaptureIsRefusedBeforeItSpoilsTheGraph) {
  machine.capturing = true;
  EXPECT_THROW(copy_and_wait(nullptr, nullptr, 4, nullptr), std::runtime_error);
  EXPECT_EQ(machine.calls, Calls{});
  EXPECT_TRUE(is_capturing(0, nullptr));
}

TEST_F(CudaRuntime, ALaunchWithoutMemoryThrowsTheDevicesOwnError) {
  machine.launch = cudaErrorMemoryAllocation;
  EXPECT_THROW(launch({}), OutOfMemory);
}

}  // namespace
}  // namespace gatherops::cuda
