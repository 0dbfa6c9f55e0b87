#include "frontend/checker.h"

#include <gtest/gtest.h>

#include <array>
#include <cstdint>
#include <limits>

#include "expect_error.h"

namespace gatherops {
namespace {

testing::AssertionResult refuses(const TensorView& view, std::string_view text) {
  return fails_with(text, [&] { Checker("op").input({.name = "x", .view = view}); });
}

TEST(Checker, RefusesUnsoundViews) {
  const std::array<float, 4> data{};
  constexpr std::int64_t kHuge = std::int64_t{1} << 40;
  EXPECT_TRUE(
      refuses({data.data(), {2, -2}}, "op: x must have no negative size, got shape [2, -2]"));
  EXPECT_TRUE(refuses({data.data(), {2, 2}, {1}}, "one stride for each axis"));
  EXPECT_TRUE(refuses({data.data(), {kHuge, kHuge}}, "at most 2^56 elements"));
  EXPECT_TRUE(refuses({data.data(), {kHuge, kHuge}, {0, 0}}, "at most 2^56 elements"));
  EXPECT_TRUE(refuses({data.data(), {2}, {std::numeric_limits<std::int64_t>::min()}}, "2^56"));
  EXPECT_TRUE(refuses({nullptr, DType::kFloat32, {1}}, "null pointer"));
  EXPECT_TRUE(refuses({reinterpret_cast<const char*>(data.data()) + 2, DType::kFloat32, {1}},
                      "aligned to its float32 elements"));
  EXPECT_TRUE(refuses({data.data(), {4}, {1}, {.type = DeviceType::kCuda, .index = 1}},
                      "a device that gatherops can use, got cuda:1: "));
}

TEST(Checker, AnEmptyViewNeedsNoData) {
  const TensorView empty(nullptr, DType::kFloat32, {3, 0});
  EXPECT_NO_THROW(Checker("op").output({"x", empty}));
}

TEST(Checker, InputsMayOverlapButOutputsMayNot) {
  const std::array<float, 8> data{};
  const TensorView front(data.data(), {5});
  const TensorView back(data.data() + 4, {4});
  Checker check("op");
  check.input({.name = "a", .view = front});
  EXPECT_NO_THROW(check.input({"b", front}));
  EXPECT_TRUE(fails_with("out must not overlap a", [&] { check.output({"out", back}); }));
  EXPECT_TRUE(fails_with("out must not overlap itself", [&] {
    Checker("op").output({"out", TensorView(data.data(), {2, 2}, {0, 1})});
  }));
}

TEST(Dims, HoldsAtMostEightAxes) {
  EXPECT_TRUE(fails_with("at most 8 axes, got 9", [] { Dims{1, 1, 1, 1, 1, 1, 1, 1, 1}; }));
}

}  // namespace
}  // namespace gatherops
