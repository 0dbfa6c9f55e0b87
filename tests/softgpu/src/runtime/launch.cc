// Launches, and their limits.

#include <algorithm>
#include <cstring>
#include <utility>

#include "machine/warp.h"
#include "runtime/kernels.h"
#include "runtime/streams.h"

using namespace softgpu;  // NOLINT(google-build-using-namespace)

namespace {

struct Configuration {
  dim3 grid;
  dim3 block;
  std::size_t shared_bytes;
  cudaStream_t stream;
};

thread_local std::vector<Configuration> pushed;

int dynamic_shared_limit(const Kernel& kernel) {
  const auto asked = kernel.dynamic_shared_limits.find(current_device());
  if (asked != kernel.dynamic_shared_limits.end()) return asked->second;
  return (48 << 10) - kernel.program->signature.static_shared_bytes;
}

/// Each quarter of a multiprocessor has 16,384 registers, which a warp takes in units of 256.
int warps_by_registers(const Kernel& kernel) {
  return 4 * (16384 / round_up(i64{std::max(kernel.registers, 1)} * kLanes, 256));
}

u32 most_threads(const Kernel& kernel) {
  return std::min<u32>(kernel.program->signature.most_threads, warps_by_registers(kernel) * kLanes);
}

void check_limits(const Kernel& kernel, const Configuration& c) {
  const auto insist = [&](bool condition, cudaError_t status, const auto&... why) {
    if (!condition) refuse_loudly(status, concat("a launch of ", kernel.name, " with ", why...));
  };
  const u64 threads = u64{c.block.x} * c.block.y * c.block.z;
  insist(threads > 0 && threads <= 1024 && c.block.z <= 64, cudaErrorInvalidConfiguration, threads,
         " threads");
  insist(c.grid.x - 1 < 0x7FFFFFFF && c.grid.y - 1 < 65535 && c.grid.z - 1 < 65535,
         cudaErrorInvalidConfiguration, "a grid of ", c.grid.x, " x ", c.grid.y, " x ", c.grid.z);
  insist(threads <= most_threads(kernel), cudaErrorLaunchOutOfResources, threads,
         " threads, where its bounds and registers allow ", most_threads(kernel));
  insist(std::cmp_less_equal(c.shared_bytes, dynamic_shared_limit(kernel)), cudaErrorInvalidValue,
         c.shared_bytes, " bytes of shared memory, where it may have ",
         dynamic_shared_limit(kernel));
  insist(kernel.program->signature.parameter_bytes <= 32764, cudaErrorInvalidValue,
         "too many parameters");
  insist(stream_of(c.stream).device == current_device(), cudaErrorInvalidResourceHandle,
         "another device's stream");
}

}  // namespace

cudaError_t cudaLaunchKernel(const void* function, dim3 grid, dim3 block, void** arguments,
                             std::size_t shared_bytes, cudaStream_t stream) {
  return call([&] {
    Kernel& kernel = load_kernel(function);
    check_limits(kernel, {grid, block, shared_bytes, stream});
    kernel.was_launched = true;
    const Signature& signature = kernel.program->signature;
    Launch launch{&*kernel.program,
                  kernel.name,
                  {grid.x, grid.y, grid.z},
                  {block.x, block.y, block.z},
                  static_cast<u32>(shared_bytes),
                  kernel.registers,
                  current_device(),
                  std::vector<std::byte>(signature.parameter_bytes)};
    for (const Parameter& parameter : signature.parameters)
      std::memcpy(&launch.parameters[parameter.offset], *arguments++, parameter.bytes);
    ++totals().launches;
    if (settings().trace) {
      print(concat("launch: blocks=", launch.blocks(), " threads=", launch.threads(), " shared=",
                   shared_bytes, " stream=", stream, " symbol=", kernel.symbol, " ", kernel.name));
    }
    stream_of(stream).submit([launch = std::move(launch)] {
      try {
        run_grid(launch);
      } catch (const Fault& fault) {
        fail(fault.what(), "\n  of ", launch.name);
      }
    });
  });
}

cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t* c, const void* function,
                                void** arguments) {
  return cudaLaunchKernel(function, c->gridDim, c->blockDim, arguments, c->dynamicSmemBytes,
                          c->stream);
}

SOFTGPU_EXPORT cudaError_t __cudaLaunchKernel(const void* function, dim3 grid, dim3 block,
                                              void** arguments, std::size_t shared_bytes,
                                              cudaStream_t stream) {
  return cudaLaunchKernel(function, grid, block, arguments, shared_bytes, stream);
}

SOFTGPU_EXPORT unsigned __cudaPushCallConfiguration(dim3 grid, dim3 block, std::size_t shared_bytes,
                                                    cudaStream_t stream) {
  pushed.push_back({grid, block, shared_bytes, stream});
  return 0;
}

SOFTGPU_EXPORT cudaError_t __cudaPopCallConfiguration(dim3* grid, dim3* block,
                                                      std::size_t* shared_bytes,
                                                      cudaStream_t* stream) {
  const Configuration c = pushed.back();
  pushed.pop_back();
  *grid = c.grid, *block = c.block, *shared_bytes = c.shared_bytes, *stream = c.stream;
  return cudaSuccess;
}

cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* to, const void* function) {
  return call([&] {
    const Kernel& kernel = load_kernel(function);
    *to = {};
    to->sharedSizeBytes = kernel.program->signature.static_shared_bytes;
    to->localSizeBytes = kernel.program->signature.local_bytes;
    to->maxThreadsPerBlock = most_threads(kernel);
    to->numRegs = kernel.registers;
    to->ptxVersion = kernel.program->module->architecture();
    to->binaryVersion = settings().card.architecture;
    to->maxDynamicSharedSizeBytes = dynamic_shared_limit(kernel);
  });
}

cudaError_t cudaFuncSetAttribute(const void* function, cudaFuncAttribute which, int value) {
  return call([&] {
    Kernel& kernel = load_kernel(function);
    if (which != cudaFuncAttributeMaxDynamicSharedMemorySize) return;
    if (i64{value} + kernel.program->signature.static_shared_bytes >
        settings().card.shared_per_block)
      refuse_loudly(cudaErrorInvalidValue,
                    concat(value, " bytes of shared memory for ", kernel.name));
    kernel.dynamic_shared_limits[current_device()] = value;
  });
}

cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(
    int* blocks, const void* function, int threads, std::size_t shared_bytes, unsigned) {
  return call([&] {
    const Kernel& kernel = load_kernel(function);
    const Card& card = settings().card;
    const int warps = round_up(threads, kLanes) / kLanes;
    const int shared =
        round_up(1024 + kernel.program->signature.static_shared_bytes + shared_bytes, 128);
    *blocks =
        std::min({card.blocks_per_processor, card.threads_per_processor / kLanes / warps,
                  warps_by_registers(kernel) / warps, (card.shared_per_block + 1024) / shared});
  });
}

cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessor(int* blocks, const void* function,
                                                          int threads, std::size_t shared_bytes) {
  return cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(blocks, function, threads,
                                                                shared_bytes, 0);
}
