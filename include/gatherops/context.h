#pragma once

#include <cstddef>
#include <cstdint>
#include <string_view>
#include <vector>

#include "gatherops/tensor.h"

#pragma GCC visibility push(default)
namespace gatherops {

/// Where a call's CPU work runs. Implement it to share your application's thread pool.
class Executor {
 public:
  using Job = void (*)(void* state, int index) noexcept;

  virtual ~Executor() = default;

  /// How many jobs can usefully run at once.
  [[nodiscard]] virtual int num_threads() const = 0;

  /// Calls `job(state, index)` once for each index below `count`, and returns when all are done.
  /// Jobs never wait for each other, so they may run in any order, or one after another.
  virtual void run(int count, Job job, void* state) = 0;
};

/// Where a call's scratch memory comes from. Used only on the calling thread, and everything is
/// returned before the call ends.
class Allocator {
 public:
  static constexpr std::size_t kAlignment = 64;

  virtual ~Allocator() = default;

  /// Returns `bytes` bytes aligned to kAlignment, or throws.
  [[nodiscard]] virtual void* allocate(std::size_t bytes) = 0;
  virtual void deallocate(void* data, std::size_t bytes) noexcept = 0;
};

/// Makes the results whose size depends on the data, such as a sparse kernel map, and all scratch
/// memory on a GPU. Used only on the calling thread. Scratch is released while the call's work is
/// still queued, so it must not be reused except by later work on the same stream.
class TensorFactory {
 public:
  virtual ~TensorFactory() = default;

  /// Returns an uninitialised, contiguous tensor, or throws.
  [[nodiscard]] virtual Tensor empty(DType dtype, const Dims& shape, Device device) = 0;
};

/// Which code runs a call on the CPU.
enum class CpuBackend : std::uint8_t {
  kAuto,       ///< default_cpu_backend().
  kReference,  ///< Each operator's definition: scalar, in double, slow.
  kBaseline,   ///< SSE2 on x86-64, NEON on Arm.
  kAvx2,
  kAvx512,
};

/// The back ends that this build and this machine can run: the fastest first, the reference last.
[[nodiscard]] std::vector<CpuBackend> available_cpu_backends();

/// The back end that the environment variable GATHEROPS_SIMD names, or else the fastest.
/// Throws Error if the variable names one that is unknown or cannot run here.
[[nodiscard]] CpuBackend default_cpu_backend();

/// The name that GATHEROPS_SIMD takes, such as "avx2".
[[nodiscard]] std::string_view name_of(CpuBackend backend) noexcept;

/// What a call runs on. `Context{}` uses every core that the process may run on.
struct Context {
  Executor* executor = nullptr;    ///< Null: a ThreadPool that the whole process shares.
  Allocator* allocator = nullptr;  ///< Null: operator new.
  void* stream = nullptr;          ///< The cudaStream_t for tensors on a GPU.
  CpuBackend cpu_backend = CpuBackend::kAuto;
  TensorFactory* factory = nullptr;  ///< Null: operator new, or cudaMallocAsync on `stream`.
  /// On a GPU, gives up floating-point atomics, so that gradients have the same bits on every run.
  bool deterministic = false;
  /// On a GPU, waits for the stream, reads the indices back and throws on a bad one, as
  /// GATHEROPS_CHECK=1 does. Otherwise a later call throws, as `synchronize` describes.
  bool check_indices = false;
  /// Kernels to prefer wherever they apply, as "name,name", the first name first. If it is empty,
  /// those of GATHEROPS_KERNELS. An unknown name is an Error that lists the known ones.
  std::string_view kernels{};
};

/// Waits for the context's stream on a GPU, and throws Error if a kernel on that GPU has met a bad
/// index. Any call on that GPU throws the same without waiting, if the kernel has run by then.
void synchronize(const Context& context, int device);

}  // namespace gatherops
#pragma GCC visibility pop
