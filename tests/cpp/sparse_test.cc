#include "gatherops/sparse.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <array>
#include <cstdint>
#include <vector>

#include "core/parallel.h"
#include "expect_error.h"
#include "meter.h"

namespace gatherops::sparse {
namespace {

template <class T>
std::vector<T> values_of(const TensorView& view, std::size_t count) {
  return {static_cast<const T*>(view.data()), static_cast<const T*>(view.data()) + count};
}

TEST(Sparse, ConvolvesALineWorkedByHand) {
  const std::array<std::int32_t, 6> coords{0, 5, 0, 1, 0, 2};
  const std::array<float, 3> features{100, 1, 10};
  const std::array<float, 3> weight{1, 2, 3};
  const TensorView x(features.data(), {3, 1});
  const TensorView w(weight.data(), {3, 1, 1});

  const KernelMap down = kernel_map({}, {coords.data(), {3, 2}}, {6},
                                    {.kernel_size = {3}, .stride = {2}, .padding = {1}});
  EXPECT_EQ(down.out_shape(), Dims{3});
  ASSERT_EQ(down.num_out(), 3);
  EXPECT_EQ(values_of<std::int32_t>(down.out_coords().value_or(x), 6),
            (std::vector{0, 0, 0, 1, 0, 2}));
  std::array<float, 3> output{};
  conv({}, x, w, down, {output.data(), {3, 1}});
  EXPECT_EQ(output, (std::array<float, 3>{3, 21, 300}));

  std::array<float, 3> back{};
  conv({}, {output.data(), {3, 1}}, w, down.inverse(), {back.data(), {3, 1}});
  EXPECT_EQ(back, (std::array<float, 3>{900, 30, 42}));

  std::array<float, 3> grad_weight{};
  conv_backward({}, x, w, down, {output.data(), {3, 1}},
                {.weight = MutableTensorView(grad_weight.data(), {3, 1, 1})});
  EXPECT_EQ(grad_weight, (std::array<float, 3>{21, 210, 30003}));
}

TEST(Sparse, AMapOutlivesItsCoordinatesAndReturnsItsScratch) {
  Meter meter;
  std::vector<std::int64_t> coords{0, 3, 1, 4};
  const KernelMap map = kernel_map({.allocator = &meter}, {coords.data(), {2, 2}}, {9},
                                   {.kernel_size = {3}, .submanifold = true});
  std::ranges::fill(coords, -1);
  EXPECT_EQ(meter.held, 0);
  EXPECT_EQ(values_of<std::int64_t>(map.out_coords().value_or(TensorView(coords.data(), {4})), 4),
            (std::vector<std::int64_t>{0, 3, 1, 4}));
}

TEST(Sparse, ScratchGrowsWithTheRowsAndNotWithTheGrid) {
  const auto peak = [](std::int64_t rows, std::int64_t side) {
    std::vector<std::int64_t> coords;
    for (std::int64_t i = rows - 1; i >= 0; --i) {
      coords.insert(coords.end(), {0, i % 7, i / 7 % 50, i / 350});
    }
    Meter meter;
    (void)kernel_map({.allocator = &meter}, {coords.data(), {rows, 4}}, {side, side, side},
                     {.kernel_size = {3}, .stride = {2}, .padding = {1}});
    return meter.peak;
  };
  EXPECT_EQ(peak(3000, 100'000), peak(3000, 100));
  EXPECT_LE(peak(30'000, 100), 11 * peak(3000, 100));
}

TEST(Sparse, AMapsScratchGrowsAsRowsTimesTaps) {
  const std::array<std::int32_t, 8> coords{0, 500, 500, 500, 0, 100, 900, 100};
  const TensorView rows(coords.data(), {2, 4});
  constexpr std::int64_t kSide = 21;
  for (const KernelMapOptions& options : std::vector<KernelMapOptions>{
           {.kernel_size = {kSide}},
           {.kernel_size = {kSide}, .dilation = {2}},
           {.kernel_size = {kSide}, .dilation = {2}, .submanifold = true},
           {.kernel_size = {kSide}, .stride = {2}, .dilation = {3}, .transposed = true}}) {
    Meter meter;
    (void)kernel_map({.allocator = &meter}, rows, {1000, 1000, 1000}, options);
    EXPECT_LE(meter.peak, Index{40} * 2 * kSide * kSide * kSide);
  }
  EXPECT_TRUE(fails_with("at most 2^24 taps", [&] {
    (void)kernel_map({}, rows, {1000, 1000, 1000}, {.kernel_size = {256, 256, 257}});
  }));
}

TEST(Sparse, FineSplittingSharesOutEachKernelOfASmallCall) {
  constexpr std::int64_t kRows = 20;
  std::vector<std::int32_t> coords;
  for (std::int32_t row = 0; row < kRows; ++row) coords.insert(coords.end(), {0, row});
  const KernelMap map = kernel_map({}, {coords.data(), {kRows, 2}}, {kRows}, {.kernel_size = {1}});
  const std::vector<float> ones(kRows, 1);
  std::vector<float> output(kRows);
  const TensorView x(ones.data(), {kRows, 1});
  const MutableTensorView y(output.data(), {kRows, 1});
  Meter meter;
  meter.threads = 3;
  const auto run = [&] {
    conv({.executor = &meter}, x, {ones.data(), {1, 1, 1}}, map, y);
    max_pool({.executor = &meter}, x, map, y);
  };
  run();
  EXPECT_EQ(meter.job_counts, std::vector<int>{});
  const FineSplitting finely;
  run();
  EXPECT_EQ(meter.job_counts, (std::vector{3, 3}));
}

TEST(Sparse, RefusesAnOutputThatOverlapsItsInputBeforeWriting) {
  const std::array<std::int32_t, 2> rows{0, 1};
  const TensorView list(rows.data(), {2});
  const KernelMap map =
      KernelMap::from_pairs({}, list, list, list, {.num_in = 2, .num_out = 2, .kernel_size = {2}});
  std::array<float, 2> data{1, 2};
  const std::array<float, 2> weight{3, 4};
  const MutableTensorView view(data.data(), {2, 1});
  EXPECT_TRUE(fails_with("output must not overlap features",
                         [&] { conv({}, view, {weight.data(), {2, 1, 1}}, map, view); }));
  EXPECT_TRUE(
      fails_with("output must not overlap features", [&] { max_pool({}, view, map, view); }));
  EXPECT_EQ(data, (std::array<float, 2>{1, 2}));
}

}  // namespace
}  // namespace gatherops::sparse
