// The CUDA sources, launch logic included, on the emulator.

#include <gtest/gtest.h>

#include <string>

#include "conformance/harness.h"
#include "emulator.h"
#include "reached_kernels.h"
#include "sampled_cases.h"

namespace gatherops::conformance {
namespace {

class EmulatedCuda : public testing::TestWithParam<Operator> {};

TEST_P(EmulatedCuda, EveryKernelMatchesTheReferenceInEveryThreadOrder) {
  const auto in_turn = [](int run) { emulator::set_order(static_cast<emulator::Order>(run)); };
  std::set<std::string_view> reached;
  for (const Suite& suite : GetParam().suites) {
    for (const int index : sampled_cases(suite)) {
      Verdict verdict = run_case_on_gpu(suite.make_case(index), {}, in_turn);
      EXPECT_EQ(verdict.failure, "") << suite.name;
      reached.merge(verdict.kernels);
    }
  }
  if (sampling_period() > 1) return;
  const auto kernels = list_kernels(CpuBackend::kReference, cuda::capabilities(0));
  EXPECT_EQ(unreached(kernels, GetParam().name, DeviceType::kCuda, reached), decltype(reached){});
}

INSTANTIATE_TEST_SUITE_P(Operators, EmulatedCuda, testing::ValuesIn(all_operators()),
                         [](const auto& op) { return std::string(op.param.name); });

}  // namespace
}  // namespace gatherops::conformance
