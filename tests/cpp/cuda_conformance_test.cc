// The CUDA sources, launch logic included, on the emulator.

#include <gtest/gtest.h>

#include <string>

#include "conformance/harness.h"
#include "emulator.h"

namespace gatherops::conformance {
namespace {

class EmulatedCuda : public testing::TestWithParam<Suite> {};

TEST_P(EmulatedCuda, MatchesTheReferenceInEveryThreadOrder) {
  for (int index = 0; index < GetParam().cases; ++index) {
    const auto in_turn = [](int run) { emulator::set_order(static_cast<emulator::Order>(run)); };
    EXPECT_EQ(run_case_on_gpu(GetParam().make_case(index), {}, in_turn).failure, "");
  }
}

INSTANTIATE_TEST_SUITE_P(Operators, EmulatedCuda, testing::ValuesIn(all_suites()),
                         [](const auto& suite) { return std::string(suite.param.name); });

}  // namespace
}  // namespace gatherops::conformance
