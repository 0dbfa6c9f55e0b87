#include <gtest/gtest.h>

#include <string>

#include "conformance/harness.h"

namespace gatherops::conformance {
namespace {

class Conformance : public testing::TestWithParam<Suite> {};

TEST_P(Conformance, EveryBackendMatchesTheReference) {
  for (int index = 0; index < GetParam().cases; ++index) {
    for (const Verdict& verdict : run_case(GetParam().make_case(index))) {
      EXPECT_EQ(verdict.failure, "");
    }
  }
}

INSTANTIATE_TEST_SUITE_P(Operators, Conformance, testing::ValuesIn(all_suites()),
                         [](const auto& suite) { return std::string(suite.param.name); });

}  // namespace
}  // namespace gatherops::conformance
