#include "core/cpu_quota.h"

#include <gtest/gtest.h>
#include <unistd.h>

#include <fstream>
#include <string>

namespace gatherops {
namespace {

class CpuQuota : public testing::Test {
 protected:
  void TearDown() override { std::filesystem::remove_all(root); }

  void put(const std::string& file, const std::string& text) const {
    std::filesystem::create_directories((root / file).parent_path());
    std::ofstream(root / file) << text << '\n';
  }

  std::filesystem::path root = testing::TempDir() + "cpu_quota_" + std::to_string(getpid());
};

TEST_F(CpuQuota, IsTheLeastOfAGroupAndItsAncestorsRoundedUp) {
  EXPECT_EQ(cpu_quota(root), std::nullopt);
  put("proc/self/cgroup", "0::/pods/server");
  put("sys/fs/cgroup/pods/server/cpu.max", "max 100000");
  EXPECT_EQ(cpu_quota(root), std::nullopt);
  put("sys/fs/cgroup/pods/cpu.max", "250000 100000");
  EXPECT_EQ(cpu_quota(root), 3);
  put("sys/fs/cgroup/pods/server/cpu.max", "50000 100000");
  EXPECT_EQ(cpu_quota(root), 1);
}

TEST_F(CpuQuota, IsFoundAtTheTopOfAVersion1Container) {
  put("proc/self/cgroup", "5:cpuset:/other\n4:cpu,cpuacct:/docker/1234");
  put("sys/fs/cgroup/cpu/cpu.cfs_period_us", "100000");
  put("sys/fs/cgroup/cpu/cpu.cfs_quota_us", "-1");
  EXPECT_EQ(cpu_quota(root), std::nullopt);
  put("sys/fs/cgroup/cpu/cpu.cfs_quota_us", "400000");
  EXPECT_EQ(cpu_quota(root), 4);
}

}  // namespace
}  // namespace gatherops
