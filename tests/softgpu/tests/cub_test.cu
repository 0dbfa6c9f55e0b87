// CUB is right on real cards, so it must be right here.

#include <gtest/gtest.h>

#include <algorithm>
#include <cub/device/device_radix_sort.cuh>
#include <cub/device/device_scan.cuh>
#include <numeric>
#include <random>

#include "device_vector.h"

namespace {

template <class Call>
void run_twice(const Call& call) {
  std::size_t bytes = 0;
  void* scratch = nullptr;
  call(scratch, bytes);
  cudaMalloc(&scratch, bytes);
  call(scratch, bytes);
}

TEST(Cub, ScansAndSorts) {
  std::mt19937 random(1);  // NOLINT(bugprone-random-generator-seed)
  for (const int count : {1, 777, 40'000}) {
    std::vector<int> keys(count);
    for (int& key : keys) key = static_cast<int>(random()) >> 11;
    int* const given = to_device(keys);
    int* const result = to_device(keys);
    run_twice([&](void* scratch, std::size_t& bytes) {
      cub::DeviceScan::ExclusiveSum(scratch, bytes, given, result, count);
    });
    std::vector<int> sums(count);
    std::exclusive_scan(keys.begin(), keys.end(), sums.begin(), 0U);
    EXPECT_EQ(to_host(result, count), sums);
    run_twice([&](void* scratch, std::size_t& bytes) {
      cub::DeviceRadixSort::SortKeys(scratch, bytes, given, result, count);
    });
    std::ranges::sort(keys);
    EXPECT_EQ(to_host(result, count), keys);
  }
}

}  // namespace
