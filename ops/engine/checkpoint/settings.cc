#include "engine/checkpoint/settings.h"

#include <atomic>
#include <filesystem>
#include <mutex>
#include <set>

#include "engine/base/error.h"
#include "engine/base/fork.h"
#include "engine/base/remote.h"
#include "engine/base/warning.h"

namespace mxrec::checkpoint {
namespace {

struct Settings {
  ForkSafeMutex mutex;
  std::optional<int64_t> step;
  std::set<std::string> saved_into;
  std::atomic<bool> in_full{false};
};
auto& settings = *new Settings;

std::string DirectoryOf(const Folder& folder) {
  if (IsRemote(folder.path())) return folder.path().substr(0, folder.path().rfind('/'));
  std::error_code ignored;
  return std::filesystem::weakly_canonical(folder.path(), ignored).parent_path();
}

}  // namespace

void SetStepToRestore(std::optional<int64_t> step) {
  std::lock_guard lock(settings.mutex);
  settings.step = step;
  settings.saved_into.clear();
}

void NoteSaveInto(const Folder& folder) {
  std::lock_guard lock(settings.mutex);
  if (settings.step) settings.saved_into.insert(DirectoryOf(folder));
}

std::string PrefixToRestore(const std::string& prefix) {
  std::lock_guard lock(settings.mutex);
  const Folder given(prefix, nullptr);
  if (!settings.step || settings.saved_into.count(DirectoryOf(given)) != 0) return prefix;
  const size_t dash = prefix.find_last_not_of("0123456789");
  if (dash == std::string::npos || dash + 1 == prefix.size() || prefix[dash] != '-') {
    Warn("init's restore_model_version does not apply to '", prefix, "', which names no step.");
    return prefix;
  }
  const std::string series = prefix.substr(0, dash + 1), step = std::to_string(*settings.step);
  const std::string padded = std::string(8 - std::min<size_t>(8, step.size()), '0') + step;
  for (const std::string& chosen : {series + step, series + padded}) {
    if (given.system().TypeOf(PlainPath(chosen) + ".index") == FileType::kRegular) return chosen;
  }
  Fail(Code::kFailedPrecondition, "init's restore_model_version is ", step, ", and there is no '",
       series + step, "'. Give the step of a checkpoint that is kept, or None for the latest.");
}

void SetSavesInFull(bool in_full) { settings.in_full = in_full; }
bool SavesInFull() { return settings.in_full; }

}  // namespace mxrec::checkpoint
