#pragma once

#include <filesystem>
#include <optional>

namespace gatherops {

/// The cores' worth of time that the process's cgroup and its ancestors allow, rounded up. Nothing
/// if they set no limit. `root` holds proc/ and sys/.
std::optional<int> cpu_quota(const std::filesystem::path& root = "/");

}  // namespace gatherops
