// The toolkit's headers convert with PTX on the device and in software on the host. They must
// agree, and its mathematical functions must be near the C library's.

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_fp8.h>
#include <gtest/gtest.h>

#include <cmath>
#include <cstring>
#include <random>

#include "device_vector.h"

namespace {

struct Results {
  unsigned long long exact[14];
  double near[8];
};

__host__ __device__ Results compute(float x, float y) {
  const auto half = [](__half h) { return __half_raw(h).x; };
  const auto bfloat = [](__nv_bfloat16 h) { return __nv_bfloat16_raw(h).x; };
  const __nv_fp8_storage_t byte = __nv_cvt_float_to_fp8(x, __NV_SATFINITE, __NV_E4M3);
  long long whole = 0;
  const float pair[] = {x, y};
  memcpy(&whole, pair, 8);
  const float small = std::fmod(x, 19.9F);
  return {
      {half(__float2half_rn(x)), half(__float2half_rz(x)), half(__float2half_ru(x)),
       half(__double2half(double{x} * y)), bfloat(__float2bfloat16_rn(x)),
       bfloat(__float2bfloat16_rd(x)), byte, __nv_cvt_fp8_to_halfraw(byte, __NV_E4M3).x,
       __nv_cvt_float_to_fp8(x, __NV_SATFINITE, __NV_E5M2),
       half(__hmul(__half(x), __half(y)) + __half(0)), 0ULL + __half2int_rz(__half(x)),
       0ULL + whole / (whole >> 40 | 1), 0ULL + (whole >> (whole & 63)) % 1000003,
       0ULL + static_cast<long long>(static_cast<float>(whole >> 2))},
      {std::exp(small), std::tanh(small), std::log(std::abs(x)), std::sin(x), std::erf(small),
       std::exp(double{small}), std::cos(double{x} * 1e20), std::pow(std::abs(double{x}), 1.7)}};
}

__global__ void compute_all(const float* numbers, Results* results) {
  const int i = blockIdx.x * blockDim.x + threadIdx.x;
  results[i] = compute(numbers[i], numbers[i + 1]);
}

TEST(Numbers, ConvertAndComputeAsOnTheHost) {
  constexpr int kCount = 8192;
  std::mt19937 random(1);  // NOLINT(bugprone-random-generator-seed)
  std::vector<float> numbers(kCount + 1);
  // Some have few bits, and so are ties.
  for (float& x : numbers) {
    const int bits = 2 + random() % 23;
    x = std::ldexp(static_cast<float>(static_cast<int>(random()) >> (32 - bits) | 1),
                   static_cast<int>(random() % 50) - 28 - bits);
  }
  Results* const results = to_device(std::vector<Results>(kCount));
  compute_all<<<kCount / 64, 64>>>(to_device(numbers), results);
  const std::vector<Results> found = to_host(results, kCount);
  for (int i = 0; i < kCount; ++i) {
    const Results expected = compute(numbers[i], numbers[i + 1]);
    for (int k = 0; k < 22; ++k) {
      const auto is_near = [&](int j) {
        const double allowed = (j < 5 ? 4e-7 : 1e-15) * std::abs(expected.near[j]);
        return std::abs(found[i].near[j] - expected.near[j]) <= allowed;
      };
      const bool agrees = k < 14 ? found[i].exact[k] == expected.exact[k] : is_near(k - 14);
      ASSERT_TRUE(agrees) << "result " << k << " of " << numbers[i] << " and " << numbers[i + 1];
    }
  }
}

}  // namespace
