#include <gtest/gtest.h>

#include <map>
#include <string>

#include "conformance/harness.h"
#include "reached_kernels.h"
#include "sampled_cases.h"

namespace gatherops::conformance {
namespace {

using Names = std::set<std::string_view>;

void run_suite(const Suite& suite, std::map<std::string_view, Names>& reached) {
  std::map<std::string_view, int> splits;
  for (const int index : sampled_cases(suite)) {
    for (Verdict& verdict : run_case(suite.make_case(index))) {
      EXPECT_EQ(verdict.failure, "") << suite.name;
      splits[verdict.backend] += static_cast<int>(verdict.split);
      reached[verdict.backend].merge(verdict.kernels);
    }
  }
  if (sampling_period() > 1 || !suite.uses_threads) return;
  // The others are empty, or have a single row. Some references use no threads.
  splits.erase(name_of(CpuBackend::kReference));
  for (const auto& [backend, count] : splits) {
    EXPECT_GE(count, 2 * suite.cases / 3) << suite.name << " seldom used threads on " << backend;
  }
}

class Conformance : public testing::TestWithParam<Operator> {};

TEST_P(Conformance, EveryKernelMatchesTheReferenceOnEveryBackend) {
  std::map<std::string_view, Names> reached;
  for (const Suite& suite : GetParam().suites) {
    if (!suite.only_for_gpus) run_suite(suite, reached);
  }
  if (sampling_period() > 1) return;
  const Names scalar = reached[name_of(CpuBackend::kReference)];
  for (const CpuBackend backend : available_cpu_backends()) {
    Names& names = reached[name_of(backend)];
    names.insert(scalar.begin(), scalar.end());
    EXPECT_EQ(unreached(list_kernels(backend, {}), GetParam().name, DeviceType::kCpu, names),
              Names{})
        << name_of(backend);
  }
}

INSTANTIATE_TEST_SUITE_P(Operators, Conformance, testing::ValuesIn(all_operators()),
                         [](const auto& op) { return std::string(op.param.name); });

TEST(Operators, EveryOperatorHasSuites) {
  Names with_kernels;
  Names with_suites;
  for (const KernelInfo& kernel : list_kernels(CpuBackend::kReference, {}))
    with_kernels.insert(kernel.op);
  for (const Operator& op : all_operators()) with_suites.insert(op.name);
  EXPECT_EQ(with_suites, with_kernels);
}

}  // namespace
}  // namespace gatherops::conformance
