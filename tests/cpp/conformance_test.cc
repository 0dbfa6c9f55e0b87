#include <gtest/gtest.h>

#include <map>
#include <string>

#include "conformance/harness.h"

namespace gatherops::conformance {
namespace {

class Conformance : public testing::TestWithParam<Suite> {};

TEST_P(Conformance, EveryBackendMatchesTheReference) {
  std::map<std::string_view, int> splits;
  for (int index = 0; index < GetParam().cases; ++index) {
    for (const Verdict& verdict : run_case(GetParam().make_case(index))) {
      EXPECT_EQ(verdict.failure, "");
      splits[verdict.backend] += static_cast<int>(verdict.split);
    }
  }
  // The others are empty, or have a single row. Some references use no threads.
  splits.erase(name_of(CpuBackend::kReference));
  for (const auto& [backend, count] : splits) {
    EXPECT_GE(count, 2 * GetParam().cases / 3) << "too few cases used threads on " << backend;
  }
}

INSTANTIATE_TEST_SUITE_P(Operators, Conformance, testing::ValuesIn(all_suites()),
                         [](const auto& suite) { return std::string(suite.param.name); });

}  // namespace
}  // namespace gatherops::conformance
