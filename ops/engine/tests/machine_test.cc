// Quotas, limits and forks.

#include <sys/wait.h>

#include <atomic>
#include <fstream>
#include <thread>

#include "engine/base/cpus.h"
#include "engine/monitor/guard.h"
#include "engine/table/resource.h"
#include "engine/tests/checked_store.h"

namespace mxrec {
namespace {

std::optional<int> QuotaWith(const std::map<std::string, std::string>& files) {
  const TemporaryDirectory root;
  for (const auto& [name, text] : files) {
    std::filesystem::create_directories(std::filesystem::path(root / name).parent_path());
    std::ofstream(root / name) << text;
  }
  return CpuQuota(root.path());
}

TEST(CpuQuota, IsTheLeastOfAGroupAndThoseAboveIt) {
  std::map<std::string, std::string> files = {
      {"proc/self/mountinfo", "3 2 0:1 / /cg rw shared:4 - cgroup2 cgroup2 rw\n"},
      {"proc/self/cgroup", "0::/pod/job\n"},
      {"cg/pod/job/cpu.max", "max 100000\n"}};
  EXPECT_EQ(QuotaWith(files), std::nullopt);
  files["cg/pod/cpu.max"] = "250000 100000\n";
  EXPECT_EQ(QuotaWith(files), 3);
  files["cg/cpu.max"] = "5000 100000\n";
  EXPECT_EQ(QuotaWith(files), 1);
  EXPECT_EQ(QuotaWith({}), std::nullopt);
}

TEST(CpuQuota, IsFoundInAContainersPartOfVersion1) {
  std::map<std::string, std::string> files = {
      {"proc/self/mountinfo",
       "3 2 0:1 /docker/a /set rw - cgroup cgroup rw,cpuset\n"
       "4 2 0:2 /docker/a /cpu rw - cgroup cgroup rw,cpu,cpuacct\n"},
      {"proc/self/cgroup", "5:cpuset:/docker/a\n4:cpu,cpuacct:/docker/a\n"},
      {"cpu/cpu.cfs_quota_us", "200000\n"},
      {"cpu/cpu.cfs_period_us", "100000\n"}};
  EXPECT_EQ(QuotaWith(files), 2);
  files["cpu/cpu.cfs_quota_us"] = "-1\n";
  EXPECT_EQ(QuotaWith(files), std::nullopt);
}

TEST(Ssd, ManyTablesShareTheOpenFiles) {
  const TemporaryDirectory root(FastTemporaryRoot());
  std::deque<CheckedStore> stores;
  for (int i = 0; i < 40; ++i) stores.emplace_back(CheckedStore::Config(64, 50, 50, {root.path()}));
  int64_t files = 0;
  for (CheckedStore& store : stores) {
    for (Key first = 0; first < 1500; first += 50) store.Step(KeyRange(first, 50));
    files += store.Stat("ssd_files");
  }
  EXPECT_LE(files, 320);
  stores[0].CheckScan();
}

TEST(Ssd, MakesItsDirectoryAgain) {
  const TemporaryDirectory root(FastTemporaryRoot());
  CheckedStore store(CheckedStore::Config(64, 50, 50, {root / "a/b"}));
  for (Key first = 0; first < 1000; first += 50) {
    if (first % 500 == 0) std::filesystem::remove_all(root / "a");
    store.Step(KeyRange(first, 50));
  }
  store.CheckScan();
  EXPECT_EQ(store.Stat("ssd_errors"), 0);
}

TEST(Fork, AChildFindsNoLockHeld) {
  const auto guard = Guard::Make({0.99, 10, 1e6, 1e6, 100});
  const auto handle = TableResource::Create("version=1")->Open();
  TableOf(handle->number())->Reset();
  const auto use = [&] {
    Guard::Find(guard->id())->Suspect("a test");
    TableOf(handle->number())->stats();
  };
  std::atomic<bool> is_done{false};
  std::thread busy([&] {
    while (!is_done) use();
  });
  for (int i = 0, status = 0; i < 30 && status == 0; ++i) {
    const pid_t child = fork();
    if (child == 0) {
      alarm(60);
      use();
      _exit(0);
    }
    waitpid(child, &status, 0);
    EXPECT_EQ(status, 0);
  }
  is_done = true;
  busy.join();
}

}  // namespace
}  // namespace mxrec
