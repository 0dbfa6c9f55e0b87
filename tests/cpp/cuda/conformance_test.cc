// The compiled kernels and their launch code, on the software GPU.

#include <gtest/gtest.h>

#include <set>
#include <string>
#include <vector>

#include "conformance/harness.h"
#include "cuda/sm90/probe.h"
#include "reached_kernels.h"
#include "sampled_cases.h"
#include "softgpu.h"

namespace gatherops::conformance {
namespace {

TEST(CudaConformance, EveryCompiledFunctionRunsAndMatchesTheReference) {
  const auto kernels = list_kernels(CpuBackend::kReference, cuda::capabilities(0));
  const bool is_hopper = std::ranges::any_of(kernels, [](const KernelInfo& kernel) {
    return kernel.name == "flash_sm90" && kernel.can_run;
  });
  if (is_hopper) {
    EXPECT_EQ(cuda::sm90::probe(), std::vector<std::string>());
  }
  for (const Operator& op : all_operators()) {
    std::set<std::string_view> reached;
    for (const Suite& suite : op.suites) {
      for (const int index : sampled_cases(suite)) {
        Verdict verdict = run_case_on_gpu(suite.make_case(index), {});
        EXPECT_EQ(verdict.failure, "") << suite.name << " " << index;
        reached.merge(verdict.kernels);
      }
    }
    if (sampling_period() > 1) continue;
    EXPECT_EQ(unreached(kernels, op.name, DeviceType::kCuda, reached), decltype(reached){});
  }
  if (sampling_period() > 1 || !is_hopper) return;
  for (const std::string& name : softgpu::unlaunched_functions()) {
    // CUB compiles functions for other cards too, and the idle kernel is only ever loaded.
    const bool is_exempt = name.starts_with("cub::") || name.find("idle_kernel") != name.npos;
    EXPECT_TRUE(is_exempt) << "no case launched " << name;
  }
}

}  // namespace
}  // namespace gatherops::conformance
