#pragma once

#include <set>
#include <string_view>

#include "frontend/kernel_list.h"

namespace gatherops {

/// The kernels of an operator and device that can run here, but are not among `reached`.
inline std::set<std::string_view> unreached(const std::vector<KernelInfo>& kernels,
                                            std::string_view op, DeviceType device,
                                            const std::set<std::string_view>& reached) {
  std::set<std::string_view> missed;
  for (const KernelInfo& kernel : kernels) {
    if (kernel.op == op && kernel.device == device && kernel.can_run &&
        !reached.contains(kernel.name)) {
      missed.insert(kernel.name);
    }
  }
  return missed;
}

}  // namespace gatherops
