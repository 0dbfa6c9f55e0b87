// Faults planted in a toy operator, which the conformance harness must catch.

#include "conformance/harness.h"

#include <gtest/gtest.h>

#include <cmath>
#include <functional>
#include <limits>

#include "core/scratch.h"

namespace gatherops::conformance {
namespace {

using Fault = std::function<void(const Context&, float* input, float* output)>;

/// The harness's complaint about a copy of a padded 2 x 2 matrix, followed by `fault`.
std::string complaint_about(const Fault& fault) {
  const auto copy = [&](const Context& context, std::span<const MutableTensorView> views) {
    if (views[0].dtype() == DType::kFloat64) {
      std::copy_n(static_cast<double*>(views[0].data()), 4, static_cast<double*>(views[1].data()));
      return;
    }
    auto* const input = static_cast<float*>(views[0].data());
    auto* const output = static_cast<float*>(views[1].data());
    for (const int offset : {0, 1, 3, 4}) output[offset] = input[offset];
    fault(context, input, output);
  };
  const std::vector values{1.0, 0.5, 0.25, std::numeric_limits<double>::quiet_NaN()};
  const Case test{.description = "copy",
                  .operands = {{"x", DType::kFloat32, {2, 2}, Layout::kPadded, values},
                               {"y", DType::kFloat32, {2, 2}, Layout::kPadded}},
                  .call = copy};
  return run_case(test).front().failure;
}

testing::AssertionResult catches(std::string_view text, const Fault& fault) {
  const std::string complaint = complaint_about(fault);
  return testing::AssertionResult(complaint.find(text) != std::string::npos) << complaint;
}

TEST(Harness, PassesASoundOperator) {
  EXPECT_EQ(complaint_about([](auto&, float*, float*) {}), "");
}

TEST(Harness, CatchesWrongResults) {
  EXPECT_TRUE(catches("y element 1", [](auto&, float*, float* y) { y[1] += 2e-6F; }));
  EXPECT_TRUE(catches("y element 3", [](auto&, float*, float* y) { y[4] = 0; }));
}

TEST(Harness, CatchesStrayAccesses) {
  for (const int offset : {-1, 2, 5}) {
    EXPECT_TRUE(catches("guard byte", [=](auto&, float*, float* y) { y[offset] = 0; }));
    EXPECT_TRUE(catches("y element 0", [=](auto&, float* x, float* y) { y[0] += 0 * x[offset]; }));
  }
  EXPECT_TRUE(catches("input x", [](auto&, float* x, float*) { x[0] = 0; }));
}

TEST(Harness, CatchesUninitialisedScratch) {
  EXPECT_TRUE(catches("y element 0", [](const Context& context, float*, float* y) {
    y[0] += 0 * Scratch<float>(context, 1)[0];
  }));
}

TEST(Harness, CatchesBitsThatDependOnTheThreadCount) {
  EXPECT_TRUE(catches("other bits", [](const Context& context, float*, float* y) {
    if (context.executor->num_threads() > 1) y[0] = std::nextafter(y[0], 2.0F);
  }));
}

}  // namespace
}  // namespace gatherops::conformance
