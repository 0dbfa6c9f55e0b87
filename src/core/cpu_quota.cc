#include "core/cpu_quota.h"

#include <algorithm>
#include <fstream>
#include <limits>
#include <string>

#include "core/arithmetic.h"

namespace gatherops {
namespace {

constexpr Index kNoLimit = std::numeric_limits<int>::max();

/// Version 2 of cgroups writes "max" for no limit, and version 1 writes -1.
Index limit_of(const std::filesystem::path& group) {
  Index quota = 0;
  Index period = 0;
  std::ifstream(group / "cpu.max") >> quota >> period;
  std::ifstream(group / "cpu.cfs_quota_us") >> quota;
  std::ifstream(group / "cpu.cfs_period_us") >> period;
  return quota > 0 && period > 0 ? ceil_div(quota, period) : kNoLimit;
}

}  // namespace

std::optional<int> cpu_quota(const std::filesystem::path& root) {
  Index least = kNoLimit;
  std::ifstream groups(root / "proc/self/cgroup");
  // Each line is "number:controllers:path". Version 2 lists no controllers.
  for (std::string number, controllers, path; std::getline(groups, number, ':') &&
                                              std::getline(groups, controllers, ':') &&
                                              std::getline(groups, path);) {
    if (!controllers.empty() && ("," + controllers + ",").find(",cpu,") == std::string::npos)
      continue;
    // A container may see its own group at the top, whatever the path says.
    std::filesystem::path group = root / "sys/fs/cgroup" / (controllers.empty() ? "" : "cpu");
    least = std::min(least, limit_of(group));
    for (const auto& name : std::filesystem::path(path).relative_path())
      least = std::min(least, limit_of(group /= name));
  }
  return least == kNoLimit ? std::nullopt : std::optional(static_cast<int>(least));
}

}  // namespace gatherops
