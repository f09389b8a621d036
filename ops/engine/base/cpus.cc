#include "engine/base/cpus.h"

#include <algorithm>
#include <cstdint>
#include <fstream>
#include <sstream>

namespace mxrec {
namespace {

bool ListsCpu(const std::string& names) {
  return ("," + names + ",").find(",cpu,") != std::string::npos;
}

// The process's group in the hierarchy of version 2, or in version 1's for the CPU.
std::optional<std::string> GroupOfProcess(const std::string& root, bool is_unified) {
  std::ifstream lines(root + "/proc/self/cgroup");
  for (std::string number, controllers, path; std::getline(lines, number, ':') &&
                                              std::getline(lines, controllers, ':') &&
                                              std::getline(lines, path);) {
    if (is_unified ? number == "0" : ListsCpu(controllers)) return path;
  }
  return std::nullopt;
}

std::optional<int> QuotaIn(const std::string& directory, bool is_unified) {
  int64_t quota = 0, period = 0;
  if (is_unified) {
    std::ifstream(directory + "/cpu.max") >> quota >> period;
  } else {
    std::ifstream(directory + "/cpu.cfs_quota_us") >> quota;
    std::ifstream(directory + "/cpu.cfs_period_us") >> period;
  }
  if (quota <= 0 || period <= 0) return std::nullopt;
  return static_cast<int>(std::min<int64_t>((quota - 1) / period + 1, 1 << 20));
}

}  // namespace

std::optional<int> CpuQuota(const std::string& root) {
  std::optional<int> least;
  std::ifstream mounts(root + "/proc/self/mountinfo");
  for (std::string line; std::getline(mounts, line);) {
    std::istringstream fields(line);
    std::string field, mounted_group, mount_point, type, options;
    fields >> field >> field >> field >> mounted_group >> mount_point;
    while (fields >> field && field != "-") continue;
    fields >> type >> field >> options;
    const bool is_unified = type == "cgroup2";
    if (!is_unified && !(type == "cgroup" && ListsCpu(options))) continue;
    const std::optional<std::string> group = GroupOfProcess(root, is_unified);
    if (!group) continue;
    // A container sees only its own part of the hierarchy.
    if (mounted_group == "/") mounted_group.clear();
    const bool is_inside = (*group + "/").rfind(mounted_group + "/", 0) == 0;
    std::string below = is_inside ? group->substr(mounted_group.size()) : "";
    for (;; below.resize(below.rfind('/'))) {
      const std::optional<int> quota = QuotaIn(root + mount_point + below, is_unified);
      if (quota && (!least || *quota < *least)) least = quota;
      if (below.find('/') == std::string::npos) break;
    }
  }
  return least;
}

}  // namespace mxrec
