// The CUDA sources, launch logic included, on the emulator.

#include <gtest/gtest.h>

#include <string>

#include "conformance/harness.h"
#include "emulator.h"
#include "reached_kernels.h"
#include "sampled_cases.h"

namespace gatherops::conformance {
namespace {

/// Returns the kernels that ran.
std::set<std::string_view> expect_matches(const Suite& suite) {
  const auto in_turn = [](int run) { emulator::set_order(static_cast<emulator::Order>(run)); };
  std::set<std::string_view> reached;
  for (const int index : sampled_cases(suite)) {
    Verdict verdict = run_case_on_gpu(suite.make_case(index), {}, in_turn);
    EXPECT_EQ(verdict.failure, "") << suite.name;
    reached.merge(verdict.kernels);
  }
  return reached;
}

class EmulatedCuda : public testing::TestWithParam<Operator> {};

TEST_P(EmulatedCuda, EveryKernelMatchesTheReferenceInEveryThreadOrder) {
  std::set<std::string_view> reached;
  for (const Suite& suite : GetParam().suites) {
    if (!suite.only_for_gpus) reached.merge(expect_matches(suite));
  }
  if (sampling_period() > 1) return;
  const auto kernels = list_kernels(CpuBackend::kReference, cuda::capabilities(0));
  EXPECT_EQ(unreached(kernels, GetParam().name, DeviceType::kCuda, reached), decltype(reached){});
}

INSTANTIATE_TEST_SUITE_P(Operators, EmulatedCuda, testing::ValuesIn(all_operators()),
                         [](const auto& op) { return std::string(op.param.name); });

class EmulatedHopper : public testing::TestWithParam<Suite> {};

TEST_P(EmulatedHopper, ItsKernelsMatchTheReferenceInEveryThreadOrder) {
  const emulator::OnHopper hopper;
  const std::set<std::string_view> reached = expect_matches(GetParam());
  if (sampling_period() > 1) return;
  EXPECT_TRUE(reached.contains("flash_sm90"));
  EXPECT_EQ(reached.contains("flash_backward_sm90"), GetParam().name.ends_with("backward"));
}

INSTANTIATE_TEST_SUITE_P(Suites, EmulatedHopper,
                         testing::Values(aligned_attention_suite(), long_attention_suite(),
                                         long_attention_backward_suite()),
                         [](const auto& suite) { return std::string(suite.param.name); });

}  // namespace
}  // namespace gatherops::conformance
