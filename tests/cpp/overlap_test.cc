#include "frontend/overlap.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <array>
#include <set>
#include <vector>

#include "conformance/random.h"

namespace gatherops {
namespace {

using conformance::Random;

TensorView random_view(Random& random, const std::byte* middle) {
  const DType dtype = random.pick({DType::kFloat16, DType::kFloat32});
  const auto three = [&](Index low, Index high) {
    return Dims{random.integer(low, high), random.integer(low, high), random.integer(low, high)};
  };
  return {middle + random.integer(-20, 20) * size_of(dtype), dtype, three(1, 4), three(-12, 12)};
}

std::set<const std::byte*> bytes_of(const TensorView& view) {
  std::vector bytes{static_cast<const std::byte*>(view.data())};
  const auto repeat = [&](Index count, Index step) {
    const std::size_t before = bytes.size();
    for (std::size_t i = 0; i < before * (count - 1); ++i) bytes.push_back(bytes[i] + step);
  };
  repeat(size_of(view.dtype()), 1);
  for (int axis = 0; axis < view.rank(); ++axis) {
    repeat(view.shape()[axis], view.strides()[axis] * size_of(view.dtype()));
  }
  return {bytes.begin(), bytes.end()};
}

TEST(Overlap, AgreesWithListingEveryByte) {
  alignas(8) const std::array<std::byte, 2048> memory{};
  Random random(0);
  std::array<int, 2> outcomes{};
  for (int trial = 0; trial < 2000; ++trial) {
    const TensorView a = random_view(random, &memory[1024]);
    const TensorView b = random_view(random, &memory[1024]);
    const auto in_a = bytes_of(a);
    const bool shared =
        std::ranges::any_of(bytes_of(b), [&](auto* byte) { return in_a.contains(byte); });
    ASSERT_EQ(provably_overlap(a, b), shared) << trial;
    ASSERT_EQ(provably_overlaps_itself(a),
              std::ssize(in_a) < element_count(a.shape()) * size_of(a.dtype()))
        << trial;
    ++outcomes[shared ? 1 : 0];
  }
  EXPECT_GT(std::ranges::min(outcomes), 200);
}

TEST(Overlap, SlicesOfAFusedTensorAreDisjoint) {
  constexpr Index kRows = 10'000;
  const std::vector<float> fused(kRows * 3 * 8);
  const auto slice = [&](Index first) {
    return TensorView(&fused[first], {kRows, 2, 4}, {24, 4, 1});
  };
  EXPECT_FALSE(provably_overlap(slice(0), slice(8)));
  EXPECT_TRUE(provably_overlap(slice(0), slice(7)));
}

}  // namespace
}  // namespace gatherops
