// The CUDA sources, launch logic included, on the emulator.

#include <gtest/gtest.h>

#include <string>

#include "conformance/harness.h"
#include "emulator.h"

namespace gatherops::conformance {
namespace {

class EmulatedCuda : public testing::TestWithParam<Suite> {};

TEST_P(EmulatedCuda, MatchesTheReferenceInEveryThreadOrder) {
  // A real GPU runs every case, through `python -m gatherops check`. These steps are prime to the
  // periods at which suites vary their cases.
#ifdef __SANITIZE_ADDRESS__
  constexpr int kStep = 11;
#else
  constexpr int kStep = 1;
#endif
  for (int index = 0; index < GetParam().cases; index += kStep) {
    const auto in_turn = [](int run) { emulator::set_order(static_cast<emulator::Order>(run)); };
    EXPECT_EQ(run_case_on_gpu(GetParam().make_case(index), in_turn).failure, "");
  }
}

INSTANTIATE_TEST_SUITE_P(Operators, EmulatedCuda, testing::ValuesIn(all_suites()),
                         [](const auto& suite) { return std::string(suite.param.name); });

}  // namespace
}  // namespace gatherops::conformance
