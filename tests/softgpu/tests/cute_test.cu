// CuTe chooses the fragments, swizzles and descriptors here, so they are those of real cards.

#include <gtest/gtest.h>

#include <cute/tensor.hpp>
#include <random>

#include "device_vector.h"

// At global scope, nvcc's stubs would confuse this unnamed namespace with CuTe's.
namespace cute_test {
namespace {

using namespace cute;  // NOLINT(google-build-using-namespace)
using Half = half_t;
constexpr int kSize = 64;

/// Both factors are [outer, k]. Their own layouts decide the descriptors.
template <class Atom, class Layout, bool kLeftInRegisters>
__global__ void with_wgmma(const Half* a, const Half* b, float* c) {
  __shared__ __align__(1024) Half tiles[2][kSize * kSize];
  const auto layout = tile_to_shape(Layout{}, Shape<_64, _64>{});
  Tensor left = make_tensor(make_smem_ptr(tiles[0]), layout);
  Tensor right = make_tensor(make_smem_ptr(tiles[1]), layout);
  for (int i = threadIdx.x; i < kSize * kSize; i += 128) left(i) = a[i], right(i) = b[i];
  asm volatile("fence.proxy.async;" ::: "memory");
  __syncthreads();
  const auto mma = make_tiled_mma(Atom{});
  const auto thread = mma.get_slice(threadIdx.x);
  Tensor result = thread.partition_C(make_tensor(make_gmem_ptr(c), Shape<_64, _64>{}));
  Tensor sums = thread.make_fragment_C(result);
  Tensor left_part = thread.make_fragment_A(thread.partition_A(left));
  if constexpr (kLeftInRegisters) copy(thread.partition_A(left), left_part);
  clear(sums);
  warpgroup_fence_operand(sums);
  warpgroup_arrive();
  gemm(mma, left_part, thread.make_fragment_B(thread.partition_B(right)), sums);
  warpgroup_commit_batch();
  warpgroup_wait<0>();
  warpgroup_fence_operand(sums);
  copy(sums, result);
}

/// A arrives by cp.async and a transposing ldmatrix, and B by a plain one.
__global__ void with_mma(const Half* a, const Half* b, float* c) {
  __shared__ __align__(128) Half tiles[2][kSize * kSize];
  Tensor left = make_tensor(make_smem_ptr(tiles[0]), Shape<_64, _64>{});
  Tensor right = make_tensor(make_smem_ptr(tiles[1]), Shape<_64, _64>{}, LayoutRight{});
  for (int i = threadIdx.x; i < kSize * kSize / 8; i += 128) {
    SM80_CP_ASYNC_CACHEGLOBAL<uint128_t>::copy(reinterpret_cast<const uint128_t*>(a)[i],
                                               reinterpret_cast<uint128_t*>(tiles[0])[i]);
  }
  for (int i = threadIdx.x; i < kSize * kSize; i += 128) right(i) = b[i];
  cp_async_fence();
  cp_async_wait<0>();
  __syncthreads();
  const auto mma = make_tiled_mma(SM80_16x8x16_F32F16F16F32_TN{}, Layout<Shape<_4, _1>>{},
                                  Tile<_64, _16, _16>{});
  const auto thread = mma.get_slice(threadIdx.x);
  Tensor result = thread.partition_C(make_tensor(make_gmem_ptr(c), Shape<_64, _64>{}));
  Tensor sums = thread.make_fragment_C(result);
  Tensor left_part = thread.partition_fragment_A(left);
  Tensor right_part = thread.partition_fragment_B(right);
  const auto load = [](auto tiled, auto from, auto& to) {
    const auto own = tiled.get_slice(threadIdx.x);
    copy(tiled, own.partition_S(from), own.retile_D(to));
  };
  load(make_tiled_copy_A(Copy_Atom<SM75_U16x8_LDSM_T, Half>{}, mma), left, left_part);
  load(make_tiled_copy_B(Copy_Atom<SM75_U32x4_LDSM_N, Half>{}, mma), right, right_part);
  clear(sums);
  gemm(mma, left_part, right_part, sums);
  copy(sums, result);
}

void test(void (*kernel)(const Half*, const Half*, float*), const char* what) {
  std::vector<Half> a(std::size_t{kSize} * kSize), b(a.size());
  std::vector<float> c(a.size());
  std::mt19937 random(1);  // NOLINT(bugprone-random-generator-seed)
  std::uniform_int_distribution<int> small(-15, 15);
  for (std::size_t i = 0; i < a.size(); ++i) a[i] = Half(small(random)), b[i] = Half(small(random));
  float* const result = to_device(c);
  kernel<<<1, 128>>>(to_device(a), to_device(b), result);
  for (int i = 0; i < kSize * kSize; ++i) {
    for (int k = 0; k < kSize; ++k)
      c[i] += static_cast<float>(a[i % kSize + k * kSize]) *
              static_cast<float>(b[i / kSize + k * kSize]);
  }
  EXPECT_TRUE(to_host(result, c.size()) == c) << what;
}

TEST(CuTe, ItsProductsAreExact) {
  using namespace GMMA;  // NOLINT(google-build-using-namespace)
  using ByK = SM90_64x64x16_F32F16F16_SS<Major::K, Major::K>;
  using ByOuter = SM90_64x64x16_F32F16F16_SS<Major::MN, Major::MN>;
  test(with_mma, "mma.sync, ldmatrix and cp.async");
  test(with_wgmma<ByK, Layout_K_SW128_Atom<Half>, false>, "wgmma, K-major, 128-byte swizzle");
  test(with_wgmma<ByK, Layout_K_SW32_Atom<Half>, false>, "wgmma, K-major, 32-byte swizzle");
  test(with_wgmma<ByK, Layout_K_INTER_Atom<Half>, false>, "wgmma, K-major, no swizzle");
  test(with_wgmma<ByOuter, Layout_MN_SW64_Atom<Half>, false>, "wgmma, MN-major, 64-byte swizzle");
  test(with_wgmma<ByOuter, Layout_MN_INTER_Atom<Half>, false>, "wgmma, MN-major, no swizzle");
  test(
      with_wgmma<SM90_64x64x16_F32F16F16_RS<Major::K, Major::MN>, Layout_MN_SW128_Atom<Half>, true>,
      "wgmma, A in registers, MN-major, 128-byte swizzle");
}

}  // namespace
}  // namespace cute_test
