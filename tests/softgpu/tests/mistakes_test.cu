// Mistakes planted in toy kernels and in host code. The software GPU must notice each.

#include <cstdio>
#include <cstdlib>
#include <vector>

#include "device_vector.h"
#include "expect_noticed.h"

extern __shared__ int shared[];

namespace {

constexpr int kThreads = 64;

__global__ void write_at(int* data, int byte) {
  *reinterpret_cast<int*>(reinterpret_cast<char*>(data) + byte) = 1;
}
__global__ void load_vector(int* data, int first) {
  const int4 words = *reinterpret_cast<int4*>(data + first);
  *data = words.x + words.y + words.z + words.w;
}
__global__ void write_shared(int index) { shared[index] = 1; }
__global__ void read_shared(int* data) { *data = shared[0]; }
__global__ void __launch_bounds__(kThreads) bounded() {}
__global__ void wrong_mask(int* data) { *data = __shfl_sync(0xFFFF, *data, 0); }
__global__ void unknown() { asm volatile("pmevent 1;"); }
__global__ void two_barriers() { asm volatile("bar.sync %0, 64;" ::"r"(threadIdx.x / 32)); }

__global__ void overrun_local(int* data, int index) {
  volatile int own[4] = {};  // NOLINT(modernize-avoid-c-arrays)
  *data = own[index];
}

__global__ void swap_warps(int* data, bool has_barrier) {
  shared[threadIdx.x] = static_cast<int>(threadIdx.x);
  has_barrier ? __syncthreads() : __syncwarp();
  data[threadIdx.x] = __shfl_xor_sync(~0U, shared[threadIdx.x ^ 32], 31);
}

/// It would pass if thread 0 always ran first.
__global__ void broadcast_without_barrier(int* data) {
  if (threadIdx.x == 0) shared[0] = 1;
  data[threadIdx.x] = shared[0];
}

__global__ void skipped_barrier() {
  if (threadIdx.x < 32) __syncthreads();
}

__global__ void shuffle_in_one_branch(int* data) {
  if (threadIdx.x % 2 == 0) data[threadIdx.x] = __shfl_sync(~0U, 1, 0);
}

__global__ void shuffle_in_two_branches(int* data) {
  data[threadIdx.x] = threadIdx.x % 2 == 0 ? __shfl_sync(~0U, 1, 0) : __shfl_xor_sync(~0U, 2, 1);
}

__global__ void no_copy_wait(int* data) {
  shared[0] = 0;
  const auto to = static_cast<unsigned>(__cvta_generic_to_shared(shared));
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(to), "l"(data) : "memory");
  *data = shared[0];
}

class Mistakes : public testing::Test {
 protected:
  void SetUp() override { cudaStreamCreateWithFlags(&side, cudaStreamNonBlocking); }

  /// After it, the first word is 1 unless the mistake gave a wrong result.
  void notices(const char* complaint, const std::function<void()>& mistake) const {
    expect_noticed(complaint, [&] {
      mistake();
      const int first = to_host(data, 1)[0];
      std::fprintf(stderr, "first word %d\n", first);
      if (first != 1) std::exit(1);
    });
  }

  int* data = to_device(std::vector<int>(kThreads));
  cudaStream_t side = nullptr;
};

TEST_F(Mistakes, ASoundKernelPasses) {
  swap_warps<<<1, kThreads, 256>>>(data, true);
  const std::vector<int> found = to_host(data, kThreads);
  for (int i = 0; i < kThreads; ++i) EXPECT_EQ(found[i], kThreads - 1 - i);
}

TEST_F(Mistakes, OfAddresses) {
  int on_host = 0;
  notices("at offset 256 of an allocation of 256", [&] { write_at<<<1, 1>>>(data, 256); });
  notices("a misaligned access", [&] { write_at<<<1, 1>>>(data, 2); });
  notices("a misaligned access", [&] { load_vector<<<1, 1>>>(data, 2); });
  notices("not device memory", [&] { write_at<<<1, 1>>>(&on_host, 0); });
  notices("the host touched device memory", [&] { std::printf("%d", *data); });
  notices("of 16 bytes of shared memory", [&] { write_shared<<<1, 1, 16>>>(4); });
  notices("of local memory", [&] { overrun_local<<<1, 1>>>(data, 4); });
  notices("freed, or not allocated", [&] { cudaFree(data), write_at<<<1, 1>>>(data, 0); });
}

TEST_F(Mistakes, OfReadingTooEarly) {
  notices("first word -1", [&] { read_shared<<<1, 1, 4>>>(data); });
  notices("first word -1", [&] { no_copy_wait<<<1, 1, 4>>>(data); });
  notices("first word 0", [&] { write_at<<<1, 1, 0, side>>>(data, 0); });
}

TEST_F(Mistakes, OfLaunches) {
  notices("where it may have 49152", [&] { write_shared<<<1, 1, 49153>>>(0); });
  notices("bounds and registers allow 64", [&] { bounded<<<1, 96>>>(); });
  notices("with 2048 threads", [&] { write_at<<<1, 2048>>>(data, 0); });
  notices("a grid of 2147483648", [&] { bounded<<<1U << 31, 1>>>(); });
  notices("a grid of 1 x 65536", [&] { bounded<<<dim3(1, 65536), 1>>>(); });
  notices("not modelled: the instruction", [&] { unknown<<<1, 1>>>(); });
  notices("during a capture", [&] {
    cudaStreamBeginCapture(side, cudaStreamCaptureModeGlobal);
    cudaStreamSynchronize(side);
  });
}

TEST_F(Mistakes, OfWarpsAndBarriers) {
  notices("mask 0xffff lacks it", [&] { wrong_mask<<<1, 32>>>(data); });
  notices("a deadlock", [&] { two_barriers<<<1, kThreads>>>(); });
  notices("never reach", [&] { skipped_barrier<<<1, kThreads>>>(); });
  notices("a divergent shuffle", [&] { shuffle_in_one_branch<<<1, 32>>>(data); });
  notices("lanes that wait elsewhere", [&] { shuffle_in_two_branches<<<1, 32>>>(data); });
}

TEST_F(Mistakes, ThatAreRaces) {
  notices("a race in shared memory", [&] { swap_warps<<<1, kThreads, 256>>>(data, false); });
  notices("a race in shared memory", [&] { broadcast_without_barrier<<<1, kThreads, 4>>>(data); });
  notices("a race in global memory", [&] { write_at<<<2, 1>>>(data, 0); });
}

}  // namespace
