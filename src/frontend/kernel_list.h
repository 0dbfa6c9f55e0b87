#pragma once

#include <optional>
#include <string_view>
#include <vector>

#include "cuda/chooser.h"
#include "cuda/runtime.h"
#include "simd/chooser.h"

namespace gatherops {

struct KernelInfo {
  std::string_view name;
  std::string_view op;  ///< Its folder in src/ops.
  std::string_view call;
  DeviceType device;
  bool on_by_default;
  bool can_run;
};

/// Collects the kernels of the choosers that an operator gives it.
class KernelList {
 public:
  CpuBackend cpu;
  std::optional<cuda::Capabilities> card;
  std::string_view op{};
  std::vector<KernelInfo> kernels{};

  void add(std::string_view call, const auto& on_cpu, const auto& on_gpu) {
    for (const auto& kernel : on_cpu.kernels()) {
      kernels.push_back({kernel.name, op, call, DeviceType::kCpu,
                         kernel.by_default != kOffByDefault,
                         kernel.runs_on(simd::capabilities_of(cpu, 1))});
    }
    add_for_gpu(call, on_gpu);
  }

  void add_for_gpu(std::string_view call, const auto& on_gpu) {
    for (const auto& kernel : on_gpu.kernels()) {
      kernels.push_back({kernel.name, op, call, DeviceType::kCuda,
                         kernel.by_default != kOffByDefault, card && kernel.runs_on(*card)});
    }
  }
};

// src/registry defines the rest, as that takes the list of operators.

/// Every kernel of every chooser, and whether it can run on this processor or card.
std::vector<KernelInfo> list_kernels(CpuBackend cpu, const std::optional<cuda::Capabilities>& card);

/// The kernels in a list such as "flash_sm80, rope_simd", in any letter case. The names that it
/// returns live for ever. For an unknown one, it throws an Error that blames `source`.
std::vector<std::string_view> kernels_named(std::string_view list, std::string_view source);

/// The kernels that GATHEROPS_KERNELS names.
const std::vector<std::string_view>& default_preferred_kernels();

}  // namespace gatherops
