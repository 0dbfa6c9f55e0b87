// What `make test-threads` runs under ThreadSanitizer.

#include <gtest/gtest.h>

#include <array>
#include <latch>
#include <thread>
#include <vector>

#include "conformance/harness.h"
#include "conformance/random.h"
#include "gatherops/gatherops.h"

namespace gatherops::conformance {
namespace {

constexpr int kCallers = 3;

template <class Body>
void on_several_threads(const Body& body) {
  std::latch ready(kCallers);
  std::array<std::jthread, kCallers> callers;
  for (int caller = 0; caller < kCallers; ++caller) {
    callers[caller] = std::jthread([&, caller] {
      ready.arrive_and_wait();
      body(caller);
    });
  }
}

class ConcurrentCalls : public testing::TestWithParam<Suite> {};

TEST_P(ConcurrentCalls, MatchTheReference) {
  on_several_threads([](int caller) {
    for (int index = caller; index < GetParam().cases; index += 8 * kCallers) {
      for (const Verdict& verdict : run_case(GetParam().make_case(index))) {
        EXPECT_EQ(verdict.failure, "");
      }
    }
  });
}

INSTANTIATE_TEST_SUITE_P(Operators, ConcurrentCalls, testing::ValuesIn(all_suites()),
                         [](const auto& suite) { return std::string(suite.param.name); });

TEST(ConcurrentCallers, ShareAMapItsInputsAndTheDefaultPool) {
  constexpr Index kRows = 3000;
  constexpr Index kChannels = 16;
  Random random(0);
  std::vector<Index> coords(3 * kRows);
  for (Index& coordinate : coords) coordinate = random.integer(0, 19);
  const std::vector<double> reals = random.reals({kRows, kChannels}, -1, 1);
  const std::vector<float> numbers(reals.begin(), reals.end());
  const sparse::KernelMap map = sparse::kernel_map({}, {coords.data(), {kRows, 3}}, {20, 20},
                                                   {.kernel_size = {3}, .submanifold = true});
  const auto convolve = [&] {
    std::vector<float> output(kRows * kChannels);
    sparse::conv({}, {numbers.data(), {kRows, kChannels}},
                 {numbers.data(), {3, 3, kChannels, kChannels}}, map.inverse(),
                 {output.data(), {kRows, kChannels}});
    return output;
  };
  std::array<std::vector<float>, kCallers> results;
  on_several_threads([&](int caller) {
    for (int call = 0; call < 5; ++call) results[caller] = convolve();
  });
  for (const std::vector<float>& result : results) EXPECT_EQ(result, convolve());
}

}  // namespace
}  // namespace gatherops::conformance
