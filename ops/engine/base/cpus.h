#pragma once

#include <optional>
#include <string>

namespace mxrec {

// How many CPUs' worth of time the process's control groups allow it, rounded up; or nothing if
// there is no quota. It reads versions 1 and 2, with `root` before each path.
std::optional<int> CpuQuota(const std::string& root = "");

}  // namespace mxrec
