// What only a C++ caller can see. The conformance suites check the numbers.

#include "gatherops/deform_attn.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <array>
#include <new>
#include <vector>

#include "core/arithmetic.h"
#include "expect_error.h"
#include "meter.h"

namespace gatherops {
namespace {

/// One head on one 32 x 32 level.
class DeformAttn : public testing::Test {
 protected:
  static constexpr Index kPixels = 1024;
  static constexpr Index kChannels = 32;
  static constexpr Index kQueries = 4000;
  static constexpr float kUntouched = 7;

  static MutableTensorView tensor(std::vector<float>& data, const Dims& shape, float fill) {
    data.assign(contiguous_strides(shape)[0] * shape[0], fill);
    return {data.data(), shape};
  }

  void forward(const MutableTensorView& to) {
    deform_attn(context, value, shapes, locations, weights, to);
  }
  void backward(const DeformAttnGradients& gradients) {
    deform_attn_backward(context, value, shapes, locations, weights, output, gradients);
  }
  static bool untouched(const MutableTensorView& view) {
    const auto* data = static_cast<const float*>(view.data());
    return std::all_of(data, data + view.strides()[0], [](float x) { return x == kUntouched; });
  }

  std::array<std::vector<float>, 6> storage;
  std::array<int, 2> sides{32, 32};
  TensorView shapes{sides.data(), {1, 2}};
  MutableTensorView value = tensor(storage[0], {1, kPixels, 1, kChannels}, 1);
  MutableTensorView locations = tensor(storage[1], {1, kQueries, 1, 1, 4, 2}, 0.5);
  MutableTensorView weights = tensor(storage[2], {1, kQueries, 1, 1, 4}, 0.25);
  MutableTensorView output = tensor(storage[3], {1, kQueries, kChannels}, kUntouched);
  MutableTensorView grad_value = tensor(storage[4], value.shape(), kUntouched);
  MutableTensorView grad_weights = tensor(storage[5], weights.shape(), kUntouched);
  Meter meter;
  Context context{.executor = &meter, .allocator = &meter, .cpu_backend = CpuBackend::kBaseline};
};

TEST_F(DeformAttn, TheDefaultContextWorks) {
  context = {};
  forward(output);
  EXPECT_EQ(std::ranges::count(storage[3], 1.0F), kQueries * kChannels);
}

TEST_F(DeformAttn, OneHeadOfOneLevelUsesEveryThreadInEveryPass) {
  meter.threads = 16;
  forward(output);
  backward({.value = grad_value, .attention_weights = grad_weights});
  // Each gather starts by copying the head.
  EXPECT_EQ(meter.job_counts, (std::vector{16, 16, 16, 16, 16}));
}

TEST_F(DeformAttn, ScratchIsAboutOneHeadOfValueAndItsSums) {
  forward(output);
  backward({.value = grad_value, .attention_weights = grad_weights});
  EXPECT_GT(meter.peak, 0);
  EXPECT_LT(meter.peak, 2 * sizeof(float) * kPixels * kChannels + 100'000);
}

TEST_F(DeformAttn, RunningOutOfScratchThrowsAndFreesTheRest) {
  meter.limit = 20'000;
  EXPECT_THROW(forward(output), std::bad_alloc);
  EXPECT_EQ(meter.held, 0);
  EXPECT_TRUE(untouched(output));
}

TEST_F(DeformAttn, RefusesABadOutput) {
  void* const data = output.data();
  EXPECT_TRUE(fails_with(
      "deform_attn: output must have shape [B, Q, M * D] = [1, 4000, 32], got [4000, 32]",
      [&] { forward({data, DType::kFloat32, {kQueries, kChannels}}); }));
  EXPECT_TRUE(fails_with(
      "output must have the dtype of value, float32, got float16",
      [&] { forward({data, DType::kFloat16, output.shape()}); }, Error::Kind::kDType));
  EXPECT_TRUE(fails_with("output must not overlap itself",
                         [&] { forward({data, DType::kFloat32, output.shape(), {0, 31, 1}}); }));
  value = {data, DType::kFloat32, value.shape()};
  EXPECT_TRUE(fails_with("output must not overlap value", [&] { forward(output); }));
  EXPECT_TRUE(untouched(output));
}

TEST_F(DeformAttn, OneBadGradientLeavesTheOthersUnwritten) {
  EXPECT_TRUE(fails_with("gradients.sampling_locations must have shape", [&] {
    backward({.value = grad_value, .sampling_locations = grad_weights});
  }));
  EXPECT_TRUE(fails_with("gradients.attention_weights must not overlap attention_weights",
                         [&] { backward({.value = grad_value, .attention_weights = weights}); }));
  EXPECT_TRUE(fails_with("gradients.attention_weights must not overlap gradients.value", [&] {
    backward({.value = grad_value,
              .attention_weights = MutableTensorView(storage[4].data(), weights.shape())});
  }));
  EXPECT_TRUE(untouched(grad_value));
}

}  // namespace
}  // namespace gatherops
