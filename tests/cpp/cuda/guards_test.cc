// What the CUDA back end does with bad indices, and how often it waits and launches.

#include <gtest/gtest.h>

#include <algorithm>
#include <bit>
#include <cmath>
#include <numeric>
#include <string>
#include <vector>

#include "expect_error.h"
#include "frontend/dispatcher.h"
#include "gatherops/gatherops.h"
#include "gatherops/map_tensors.h"
#include "mapped_tensors.h"
#include "softgpu.h"

namespace gatherops {
namespace {

constexpr Context kChecking{.check_indices = true};

class CudaGuards : public testing::Test, protected MappedTensors {
 protected:
  void TearDown() override { EXPECT_NO_THROW(synchronize({}, 0)); }

  /// Whether the calls so far have recorded this fault.
  static testing::AssertionResult recorded(std::string_view text) {
    return fails_with(text, [] { synchronize({}, 0); });
  }

  MutableTensorView ones(const Dims& shape) { return tensor<float>(shape, {1}); }
  MutableTensorView indices(const std::vector<Index>& values) {
    return tensor({std::ssize(values)}, values);
  }

  /// bfloat16 of `[..., 8]`, whose rows repeat one each of `values`. They must be exact in it.
  MutableTensorView bfloat16_rows(const Dims& shape, const std::vector<float>& values) {
    std::vector<std::uint16_t> bits;
    for (const float value : values)
      bits.insert(bits.end(), 8, std::bit_cast<std::uint32_t>(value) >> 16);
    return tensor(shape, bits, DType::kBFloat16);
  }
  static float bfloat16_row(const MutableTensorView& view, Index row) {
    cudaDeviceSynchronize();
    return std::bit_cast<float>(
        std::uint32_t{static_cast<const std::uint16_t*>(view.data())[8 * row]} << 16);
  }

  /// For each of `rows` equal parts, whether all of it is NaN.
  static std::vector<bool> nan_rows(const MutableTensorView& view, Index rows) {
    cudaDeviceSynchronize();
    const Index length = element_count(view.shape()) / rows;
    std::vector<bool> result;
    for (const auto* row = static_cast<const float*>(view.data()); std::ssize(result) < rows;
         row += length) {
      result.push_back(std::all_of(row, row + length, [](float x) { return std::isnan(x); }));
    }
    return result;
  }

  /// How often `call` launches a kernel, and waits for the device.
  static std::pair<int, int> launches_and_waits(const std::function<void()>& call) {
    const softgpu::Totals before = softgpu::totals();
    call();
    return {softgpu::totals().launches - before.launches, softgpu::totals().waits - before.waits};
  }
};

TEST_F(CudaGuards, ARowOutsideTheFeaturesGivesNaNOrIsSkipped) {
  const MutableTensorView two = ones({2, 4});
  const MutableTensorView three = ones({3, 4});
  const sparse::Links links{indices({-1, 2, 1})};
  sparse::gather({}, two, links, three);
  EXPECT_EQ(nan_rows(three, 3), (std::vector{false, true, false}));
  EXPECT_TRUE(recorded("sparse.gather: rows must be -1 or one of the rows"));
  sparse::scatter({}, three, links, two);
  EXPECT_EQ(nan_rows(two, 2), (std::vector{false, false}));
  EXPECT_TRUE(recorded("sparse.scatter: rows must be -1 or one of the rows"));
  sparse::global_pool({}, three, indices({0, -1, 1}), two, sparse::Reduction::kMax);
  EXPECT_TRUE(recorded("sparse.global_pool: samples must be at least 0"));
  EXPECT_TRUE(fails_with("2 rows, got 2", [&] { sparse::gather(kChecking, two, links, three); }));
}

TEST_F(CudaGuards, BadOffsetsKeepASearchInsideItsClouds) {
  const MutableTensorView cloud = ones({4, 3});
  const MutableTensorView rows = tensor<Index>({4, 2}, {0});
  for (const std::vector<Index>& bad :
       {std::vector<Index>{1, 2, 4}, {0, Index{1} << 40, 4}, {0, -9, 4}, {0, 2, 5}}) {
    points::knn({}, cloud, cloud, rows, ones({4, 2}), {indices(bad), indices({0, 1, 4})});
    EXPECT_TRUE(recorded("points.knn: point_offsets and query_offsets must run from 0"));
    points::ball_query({}, cloud, cloud, {1}, rows, {indices({0, 1, 4}), indices(bad)});
    EXPECT_TRUE(recorded("points.ball_query: point_offsets and"));
    points::farthest_points({}, cloud, tensor<Index>({2, 2}, {0}), indices(bad));
    EXPECT_TRUE(recorded("points.farthest_points: point_offsets and"));
  }
}

TEST_F(CudaGuards, APositionOutsideTheTableGivesNaN) {
  const MutableTensorView q = ones({3, 2, 8});
  const auto rotate = [&](const Context& context) {
    rope(context, q, std::nullopt, indices({-1, 3, 4}), ones({4, 8}));
  };
  EXPECT_TRUE(fails_with("got -1 for token 0", [&] { rotate(kChecking); }));
  EXPECT_EQ(launches_and_waits([&] { rotate({}); }), std::pair(1, 0));
  EXPECT_EQ(nan_rows(q, 3), (std::vector{true, false, true}));
  EXPECT_TRUE(recorded("rope: positions must lie within the rotary table"));
}

TEST_F(CudaGuards, TheFirstCallThatCanSeeAFaultThrowsItOnceAndWritesNothing) {
  const MutableTensorView q = ones({1, 1, 2});
  const auto rotate = [&, table = ones({1, 2})](const MutableTensorView& x, Index position) {
    rope({}, x, std::nullopt, indices({position}), table);
  };
  rotate(ones({1, 1, 2}), 1);
  rotate(ones({1, 1, 2}), 0);  // The first kernel has not run yet.
  cudaDeviceSynchronize();
  EXPECT_EQ(launches_and_waits([&] {
              EXPECT_TRUE(fails_with("An earlier call on cuda:0", [&] { rotate(q, 0); }));
            }),
            std::pair(0, 0));
  rotate(q, 0);
  synchronize({}, 0);
  EXPECT_EQ(static_cast<float*>(q.data())[1], 2);
}

TEST_F(CudaGuards, ARepeatedSlotIsAFault) {
  for (const Index tokens : {5, 1024, 1025}) {
    for (const CacheScale& scale : {CacheScale(1.0), CacheScale(2.0)}) {
      std::vector<Index> slots(tokens);
      std::iota(slots.rbegin(), slots.rend(), 0);
      slots[1] = slots[2] = -1;
      const auto write = [&] {
        write_kv_cache({}, ones({tokens, 2, 8}), ones({tokens, 2, 8}), ones({tokens, 1, 2, 8}),
                       ones({tokens, 1, 2, 8}), indices(slots), scale);
      };
      write();
      EXPECT_NO_THROW(synchronize({}, 0));
      slots.back() = slots[3];
      EXPECT_EQ(launches_and_waits(write), std::pair(1, 0));
      EXPECT_TRUE(recorded("write_kv_cache: slots must not repeat")) << tokens;
    }
  }
}

TEST_F(CudaGuards, ATokenThatInt8CannotHoldIsAFault) {
  const auto cache = [&] { return tensor<std::int8_t>({1, 1, 1, 2}, {0}, DType::kInt8); };
  for (const Index slot : {-1, 0}) {
    write_kv_cache({}, ones({1, 1, 2}), tensor<float>({1, 1, 2}, {1, INFINITY}), cache(), cache(),
                   indices({slot}), 0.5, 0.5);
    EXPECT_EQ(static_cast<bool>(recorded("must be finite for an int8 cache")), slot == 0);
  }
}

TEST_F(CudaGuards, ASlotOutsideTheCacheIsSkipped) {
  const MutableTensorView k_cache = tensor<float>({2, 2, 1, 4}, {NAN});
  const auto write = [&](const Context& context) {
    write_kv_cache(context, ones({2, 1, 4}), ones({2, 1, 4}), k_cache, ones({2, 2, 1, 4}),
                   indices({4, 2}));
  };
  EXPECT_TRUE(fails_with("got 4 for token 0", [&] { write(kChecking); }));
  EXPECT_EQ(launches_and_waits([&] { write({}); }), std::pair(1, 0));
  EXPECT_EQ(nan_rows(k_cache, 4), (std::vector{true, true, false, true}));
  EXPECT_TRUE(recorded("write_kv_cache: slots must be below"));
}

TEST_F(CudaGuards, ABadScaleSkipsItsHeadsWritesAndGivesItNaN) {
  for (const float bad : {0.0F, -1.0F, NAN, INFINITY}) {
    const TensorView scales = tensor<float>({2}, {2, bad});
    const MutableTensorView cache = tensor<float>({1, 1, 2, 4}, {NAN});
    const auto write = [&](const Context& context) {
      write_kv_cache(context, ones({1, 2, 4}), ones({1, 2, 4}), cache, ones({1, 1, 2, 4}),
                     indices({0}), scales);
    };
    EXPECT_TRUE(fails_with("k_scale must be positive", [&] { write(kChecking); }));
    EXPECT_EQ(launches_and_waits([&] { write({}); }), std::pair(1, 0));
    EXPECT_EQ(nan_rows(cache, 2), (std::vector{false, true}));
    EXPECT_TRUE(recorded("write_kv_cache: k_scale and v_scale must be positive"));

    for (const bool of_keys : {true, false}) {
      const MutableTensorView output = ones({1, 2, 4});
      const auto attend = [&](const Context& context) {
        paged_attention(context, ones({1, 2, 4}),
                        {ones({1, 1, 2, 4}), ones({1, 1, 2, 4}), tensor<Index>({1, 1}, {0}),
                         indices({1}), of_keys ? CacheScale(scales) : CacheScale(1.0),
                         of_keys ? CacheScale(1.0) : CacheScale(scales)},
                        {}, output, {.causal = true});
      };
      EXPECT_TRUE(fails_with("_scale must be positive", [&] { attend(kChecking); }));
      attend({});
      EXPECT_EQ(nan_rows(output, 2), (std::vector{false, true}));
      EXPECT_TRUE(recorded("paged_attention: k_scale and v_scale must be positive"));
    }
  }
}

TEST_F(CudaGuards, ALevelOutsideTheValueGivesNaN) {
  for (const Index channels : {4, 16}) {  // For the general kernels, and the dense ones.
    for (const Index height : {Index{3}, Index{1}, Index{-2}, Index{1} << 62}) {
      const TensorView value = ones({1, 4, 1, channels});
      const TensorView shapes = tensor<Index>({1, 2}, {height, 2});
      const TensorView points = ones({1, 2, 1, 1, 1, 2});
      const TensorView weights = ones({1, 2, 1, 1, 1});
      const MutableTensorView output = ones({1, 2, channels});
      const auto sample = [&](const Context& context) {
        deform_attn(context, value, shapes, points, weights, output);
      };
      EXPECT_TRUE(fails_with("spatial_shapes must", [&] { sample(kChecking); }));
      EXPECT_EQ(launches_and_waits([&] { sample({}); }), std::pair(1, 0));
      EXPECT_EQ(nan_rows(output, 2), (std::vector{true, true}));
      EXPECT_TRUE(recorded("deform_attn: spatial_shapes must keep each level"));

      const MutableTensorView by_point = ones(points.shape());
      const MutableTensorView by_weight = ones(weights.shape());
      deform_attn_backward({}, value, shapes, points, weights, ones(output.shape()),
                           {ones(value.shape()), by_point, by_weight});
      EXPECT_TRUE(nan_rows(by_point, 1)[0] && nan_rows(by_weight, 1)[0]);
      EXPECT_TRUE(recorded("deform_attn_backward: spatial_shapes"));
    }
  }
}

TEST_F(CudaGuards, ManyLevelsFromTheHostNeedNoWait) {
  const std::vector<Index> shapes(80, 1);
  const MutableTensorView output = ones({1, 1, 1});
  const auto [launches, waits] = launches_and_waits([&] {
    deform_attn({}, ones({1, 40, 1, 1}), {shapes.data(), {40, 2}},
                tensor<float>({1, 1, 1, 40, 1, 2}, {0.5}), ones({1, 1, 1, 40, 1}), output);
  });
  EXPECT_EQ(waits, 0);
  synchronize({}, 0);
  EXPECT_EQ(*static_cast<float*>(output.data()), 40);
}

TEST_F(CudaGuards, ABadPageOrLengthSpoilsOnlyItsSequence) {
  const MutableTensorView cache = ones({2, 300, 1, 8});
  const PagedKv kv{cache, cache, tensor<Index>({5, 2}, {0, 1, 0, 2, 1, -1, 0, 1, 0, 1}),
                   indices({600, 600, 300, 601, -1})};
  const MutableTensorView output = ones({5, 2, 8});
  const auto attend = [&](const Context& context) {
    paged_attention(context, ones({5, 2, 8}), kv, std::nullopt, output, {.causal = true});
  };
  EXPECT_TRUE(fails_with("got 601 for sequence 3", [&] { attend(kChecking); }));
  EXPECT_EQ(launches_and_waits([&] { attend({}); }).second, 0);
  EXPECT_EQ(nan_rows(output, 5), (std::vector{false, true, false, true, true}));
  EXPECT_TRUE(recorded("paged_attention: "));
}

TEST_F(CudaGuards, EachTableOfAPagedCallHasItsOwnRule) {
  const MutableTensorView cache = ones({1, 2, 1, 8});
  const auto attend = [&](Index block, Index length, Index offset) {
    paged_attention({}, ones({1, 1, 8}),
                    {cache, cache, tensor<Index>({1, 1}, {block}), indices({length})}, std::nullopt,
                    ones({1, 1, 8}), {.causal = true, .q_offset = indices({offset})});
  };
  attend(1, 2, 1);
  EXPECT_TRUE(recorded("block_table must name one of the cache's blocks"));
  attend(0, 3, 1);
  EXPECT_TRUE(recorded("kv_lens must be from 0"));
  attend(0, 2, Index{1} << 60);
  EXPECT_TRUE(recorded("q_offset must be within"));
}

TEST_F(CudaGuards, BadOffsetsLeaveNoRowUnwritten) {
  const std::vector<Index> sound{0, 20, 40};
  const std::vector<std::vector<Index>> bad{
      {0, 41, 40}, {0, 30, 20}, {-1, 20, 40}, {0, 20, 99}, {5, 20, 39}};
  for (const std::vector<Index>& offsets : bad) {
    for (const bool of_queries : {true, false}) {
      if (!of_queries && offsets[0] == 5) continue;  // Keys may be left over.
      const TensorView x = ones({40, 1, 8});
      const TensorView queries = indices(of_queries ? offsets : sound);
      const TensorView keys = indices(of_queries ? sound : offsets);
      const char* const rule = of_queries ? "cu_seqlens_q must" : "cu_seqlens_k must";
      const std::array results{ones(x.shape()), ones({40, 1}), ones(x.shape()), ones(x.shape()),
                               ones(x.shape())};
      varlen_attention({}, x, x, x, queries, keys, results[0], {.lse = results[1]});
      EXPECT_TRUE(recorded(rule));
      varlen_attention_backward({}, x, x, x, queries, keys, {x},
                                {results[2], results[3], results[4]});
      EXPECT_TRUE(recorded(rule));
      for (const MutableTensorView& result : results) EXPECT_TRUE(nan_rows(result, 1)[0]);
    }
  }
  EXPECT_TRUE(fails_with("got one offset", [&] {
    const TensorView x = ones({2, 1, 8});
    varlen_attention({}, x, x, x, indices({0}), indices({0}), ones(x.shape()));
  }));
}

TEST_F(CudaGuards, AMapWithARowOutOfRangeIsAFault) {
  const auto rows = [&](std::int32_t row) { return tensor<std::int32_t>({1}, {row}); };
  const sparse::KernelMap map =
      sparse::map_of({indices({0, 1}), rows(0), rows(0), rows(0), rows(0), rows(0), rows(7)}, {1});
  sparse::conv({}, ones({1, 3}), ones({1, 3, 4}), map, ones({1, 4}));
  EXPECT_TRUE(recorded("kmap must be as it was built"));
  sparse::conv({}, bfloat16_rows({1, 8}, {1}), bfloat16_rows({1, 8, 8}, {1}), map.tiled({}),
               bfloat16_rows({1, 8}, {1}));
  EXPECT_TRUE(recorded("kmap must be as it was built"));
}

TEST_F(CudaGuards, AMapCanBeReleasedWithoutAWait) {
  sparse::KernelMap map =
      sparse::kernel_map({}, tensor<Index>({1, 2}, {0}), {8}, {.kernel_size = {3}});
  sparse::conv({}, ones({1, 3}), ones({3, 3, 4}), map, ones({1, 4}));
  EXPECT_EQ(launches_and_waits([&] { std::move(map).release_after({}); }), std::pair(0, 0));
}

TEST_F(CudaGuards, AMapWaitsOnceAndAConvolutionNever) {
  const MutableTensorView coords = tensor<Index>({2, 2}, {0, 1, 0, 7});
  std::optional<sparse::KernelMap> map;
  EXPECT_EQ(launches_and_waits([&] {
              map = sparse::kernel_map({}, coords, {8}, {.kernel_size = {3}});
            }).second,
            1);
  const auto convolve = [&] {
    sparse::conv({}, ones({2, 3}), ones({3, 3, 4}), map.value(), ones({3, 4}));
  };
  EXPECT_EQ(launches_and_waits(convolve).second, 0);
  EXPECT_TRUE(fails_with("got 7 in row 1 on spatial axis 0",
                         [&] { (void)sparse::kernel_map({}, coords, {7}, {.kernel_size = {3}}); }));
  EXPECT_TRUE(fails_with("taps must be at least 0 and below 1, got 1 for pair 0", [&] {
    (void)sparse::KernelMap::from_pairs({}, indices({0}), indices({0}), indices({1}), {1, 1, {1}});
  }));
}

TEST_F(CudaGuards, ATiledMapConvolvesInOneLaunch) {
  const sparse::KernelMap map =
      sparse::kernel_map({}, tensor<Index>({2, 2}, {0, 1, 0, 7}), {8}, {.kernel_size = {3}});
  const auto halves = [&](const Dims& shape) {
    return MutableTensorView(ones(shape).data(), DType::kFloat16, shape, contiguous_strides(shape),
                             {DeviceType::kCuda});
  };
  const auto cost = [&](const sparse::KernelMap& of) {
    return launches_and_waits(
        [&] { sparse::conv({}, halves({2, 8}), halves({3, 8, 8}), of, halves({3, 8})); });
  };
  EXPECT_EQ(cost(map), std::pair(3, 0));
  EXPECT_EQ(cost(map.tiled({})), std::pair(1, 0));
}

TEST_F(CudaGuards, AMapTakesABatchIndexThatItsHashTableCannot) {
  constexpr Index kFar = Index{1} << 59;
  const sparse::KernelMap map =
      sparse::kernel_map({}, tensor<Index>({3, 2}, {kFar - 1, 1, kFar, 2, kFar, 3}), {8},
                         {.kernel_size = {3}, .submanifold = true});
  EXPECT_EQ(map.num_pairs(), 5);
}

TEST_F(CudaGuards, AMapTooLargeToScanIsRefusedAtOnce) {
  const MutableTensorView coords = tensor<Index>({40'000, 4}, {0});
  const auto build = [&] {
    (void)sparse::kernel_map({}, coords, {99, 99, 99}, {.kernel_size = {40}});
  };
  EXPECT_EQ(launches_and_waits(
                [&] { EXPECT_TRUE(fails_with("rows times taps must be below 2^31", build)); }),
            std::pair(0, 0));
}

TEST_F(CudaGuards, TensorsMustShareADevice) {
  const std::vector<Index> positions{0};
  EXPECT_TRUE(fails_with("positions must be on the device of q, cuda:0, got cpu", [&] {
    rope({}, ones({1, 1, 2}), std::nullopt, {positions.data(), {1}}, ones({1, 2}));
  }));
}

/// For each generation's pair of attention kernels.
class TensorCoreGuards : public CudaGuards, public testing::WithParamInterface<std::string> {
 protected:
  void TearDown() override {
    if (IsSkipped()) return;
    CudaGuards::TearDown();
    EXPECT_TRUE(log_.chosen.contains("flash_" + GetParam()));
    EXPECT_FALSE(log_.chosen.contains("attention_backward_simt"));
  }

  void SetUp() override {
    if (GetParam() == "sm90" && cuda::capabilities(0).architecture != 90) GTEST_SKIP();
  }

  [[nodiscard]] Context context() const { return {.kernels = kernels_}; }

 private:
  KernelLog log_;
  std::string kernels_ = "flash_" + GetParam() + ",flash_backward_" + GetParam();
};

INSTANTIATE_TEST_SUITE_P(Kernels, TensorCoreGuards, testing::Values("sm80", "sm90"),
                         [](const auto& kernels) { return kernels.param; });

TEST_P(TensorCoreGuards, HugeScoresDoNotOverflowTheFusedExponent) {
  for (const Index queries : {1, 20}) {
    for (const float size : {3.0F, 0x1.8p8F, 0x1.ap20F, 0x1.6p40F}) {
      const MutableTensorView q = bfloat16_rows({1, queries, 1, 8}, {size});
      const MutableTensorView k = bfloat16_rows({1, 3, 1, 8}, {-size, size, size});
      const MutableTensorView v = bfloat16_rows({1, 3, 1, 8}, {100, 1, 3});
      const MutableTensorView output = bfloat16_rows(q.shape(), {0});
      attention(context(), q, k, v, output, {.scale = 0.3});
      EXPECT_EQ(bfloat16_row(output, queries - 1), 2) << size;

      const MutableTensorView grad_v = bfloat16_rows(v.shape(), {0});
      attention_backward(context(), q, k, v, {bfloat16_rows(q.shape(), {1})}, {.v = grad_v},
                         {.scale = 0.3});
      EXPECT_NEAR(bfloat16_row(grad_v, 0), 0, 1e-15) << size;
      EXPECT_EQ(bfloat16_row(grad_v, 2), static_cast<float>(queries) / 2) << size;
    }
  }
}

TEST_P(TensorCoreGuards, BlocksReachEveryRowWhenOnlySomeHeadsFitTheCacheAtOnce) {
  // Each of the six streams counts as 8 MB, so they go as a group of four and one of two.
  constexpr Index kKeys = 250'000;
  constexpr Index kQueries = 200;
  const MutableTensorView heads = bfloat16_rows({2, 1, 3, 8}, {1, 2, 3, 4, 5, 6});
  const TensorView repeated(heads.data(), heads.dtype(), {2, kKeys, 3, 8}, {24, 0, 8, 1}, kGpu);
  const MutableTensorView output = bfloat16_rows({2, kQueries, 3, 8}, {0});
  attention(context(), bfloat16_rows(output.shape(), {0}), repeated, repeated, output,
            {.causal = true, .window = {.left = 3}});
  for (Index row = 0; row < 6 * kQueries; ++row) {
    const Index stream = row / (3 * kQueries) * 3 + row % 3;
    ASSERT_EQ(bfloat16_row(output, row), stream + 1) << row;
  }
}

TEST_P(TensorCoreGuards, ABadPageOrLengthSpoilsOnlyItsSequence) {
  constexpr Index kWraps = Index{1} << 32;
  const MutableTensorView cache = bfloat16_rows({2, 150, 1, 8}, {1});
  const PagedKv kv{cache, cache,
                   tensor<Index>({7, 2}, {0, 1, 0, 2, 1, -1, 0, 1, 0, 1, kWraps, 1, 0, 1}),
                   indices({300, 300, 150, 301, -1, 300, kWraps + 5})};
  const MutableTensorView output = bfloat16_rows({140, 1, 8}, {0});
  paged_attention(context(), bfloat16_rows(output.shape(), {1}), kv,
                  indices({0, 20, 40, 60, 80, 100, 120, 140}), output, {.causal = true});
  for (Index row = 0; row < 140; ++row) {
    const float value = bfloat16_row(output, row);
    EXPECT_TRUE(row / 20 == 0 || row / 20 == 2 ? value == 1 : std::isnan(value)) << row;
  }
  EXPECT_TRUE(recorded("paged_attention: "));
}

TEST_P(TensorCoreGuards, BadOffsetsLeaveNoRowUnwritten) {
  const MutableTensorView q = bfloat16_rows({60, 1, 8}, {1});
  const MutableTensorView keys = bfloat16_rows({9, 1, 8}, {1});
  const MutableTensorView query_offsets = indices({0, 20, 40, 99, -5, Index{1} << 40});
  const MutableTensorView key_offsets = indices({0, 4, 10, 3, 1, 2});
  const MutableTensorView output = bfloat16_rows(q.shape(), {7});
  const MutableTensorView grad_q = bfloat16_rows(q.shape(), {7});
  varlen_attention(context(), q, keys, keys, query_offsets, key_offsets, output);
  EXPECT_TRUE(recorded("varlen_attention: cu_seqlens_"));
  varlen_attention_backward(context(), q, keys, keys, query_offsets, key_offsets, {q},
                            {.q = grad_q, .k = bfloat16_rows(keys.shape(), {0})});
  EXPECT_TRUE(recorded("varlen_attention_backward: cu_seqlens_"));
  for (Index row = 0; row < 60; ++row)
    EXPECT_TRUE(std::isnan(bfloat16_row(output, row)) && std::isnan(bfloat16_row(grad_q, row)));
}

}  // namespace
}  // namespace gatherops
