#include "core/element.h"

#include <gtest/gtest.h>

#include <array>
#include <bit>
#include <cmath>
#include <cstdint>
#include <limits>
#include <vector>

#include "gatherops/deform_attn.h"

namespace gatherops {
namespace {

double decode(DType dtype, int bits) {
  const auto narrow = static_cast<std::uint16_t>(bits);
  return load_element(dtype, reinterpret_cast<const std::byte*>(&narrow));
}

int encode(DType dtype, double value) {
  std::uint16_t bits = 0;
  store_element(dtype, reinterpret_cast<std::byte*>(&bits), value);
  return bits;
}

TEST(Element, KnownBitPatterns) {
  EXPECT_EQ(decode(DType::kFloat16, 0x3C00), 1);
  EXPECT_EQ(decode(DType::kFloat16, 0xFBFF), -65504);
  EXPECT_EQ(decode(DType::kFloat16, 0x0001), 0x1p-24);
  EXPECT_EQ(decode(DType::kFloat16, 0x7C00), std::numeric_limits<double>::infinity());
  EXPECT_TRUE(std::isnan(decode(DType::kFloat16, 0x7C01)));
  EXPECT_EQ(encode(DType::kFloat16, 65519.9), 0x7BFF);
  EXPECT_EQ(encode(DType::kFloat16, 65520), 0x7C00);
  EXPECT_EQ(encode(DType::kFloat16, -1e300), 0xFC00);
  for (std::uint32_t bits = 0; bits <= 0x7F80; ++bits) {
    ASSERT_EQ(decode(DType::kBFloat16, static_cast<int>(bits)), std::bit_cast<float>(bits << 16));
  }
}

TEST(Element, RoundsToNearestEven) {
  for (const DType dtype : {DType::kFloat16, DType::kBFloat16}) {
    for (int bits = 0; std::isfinite(decode(dtype, bits + 1)); ++bits) {
      const double low = decode(dtype, bits);
      const double tie = low + ulp_at(dtype, low) / 2;
      ASSERT_EQ(encode(dtype, -low), bits | 0x8000);
      ASSERT_EQ(encode(dtype, std::nextafter(tie, 0.0)), bits);
      ASSERT_EQ(encode(dtype, tie), bits + bits % 2);
      ASSERT_EQ(encode(dtype, std::nextafter(tie, 1e300)), bits + 1);
    }
  }
}

// A discrete sample of one pixel is a widening, a multiplication and a narrowing.
TEST(Element, EveryBackendConvertsEvery16BitValueAlike) {
  constexpr int kValues = 1 << 16;
  std::vector<std::uint16_t> every(kValues);
  for (int bits = 0; bits < kValues; ++bits) every[bits] = bits;
  const std::array shape{1, 1};
  const std::array location{0.0F, 0.0F};
  const float weight = 1.5;  // Half of the products are ties, and the largest overflow.

  for (const DType dtype : {DType::kFloat16, DType::kBFloat16}) {
    for (const CpuBackend backend : available_cpu_backends()) {
      std::vector<std::uint16_t> output(kValues);
      deform_attn({.cpu_backend = backend}, {every.data(), dtype, {1, 1, 1, kValues}},
                  {shape.data(), {1, 2}}, {location.data(), {1, 1, 1, 1, 1, 2}},
                  {&weight, {1, 1, 1, 1, 1}}, {output.data(), dtype, {1, 1, kValues}},
                  {.mode = SamplingMode::kDiscrete});
      for (int bits = 0; bits < kValues; ++bits) {
        const double expected = decode(dtype, encode(dtype, weight * decode(dtype, bits)));
        const double actual = decode(dtype, output[bits]);
        ASSERT_TRUE(actual == expected || (std::isnan(actual) && std::isnan(expected)))
            << name_of(dtype) << ' ' << bits << " on " << name_of(backend);
      }
    }
  }
}

}  // namespace
}  // namespace gatherops
