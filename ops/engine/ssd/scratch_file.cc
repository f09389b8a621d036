#include "engine/ssd/scratch_file.h"

#include <unistd.h>

#include <algorithm>
#include <cctype>
#include <cinttypes>
#include <cstdio>
#include <cstdlib>
#include <map>
#include <mutex>
#include <random>
#include <string_view>

#include "engine/base/fork.h"
#include "engine/ssd/format.h"

namespace mxrec {
namespace {

// A name is the prefix, a label, a dash, the token and the suffix.
constexpr std::string_view kPrefix = "mx_rec-", kSuffix = ".segment";
constexpr size_t kTokenDigits = 16, kMostLabelBytes = 100;

std::string NewName(std::string label) {
  label.resize(std::min(label.size(), kMostLabelBytes));
  for (char& c : label) {
    if (!std::isalnum(static_cast<unsigned char>(c)) && c != '.') c = '_';
  }
  std::random_device entropy;
  char token[kTokenDigits + 1];
  std::snprintf(token, sizeof token, "%016" PRIx64, uint64_t{entropy()} << 32 | entropy());
  return std::string(kPrefix) + label + "-" + token + std::string(kSuffix);
}

bool IsScratchName(std::string_view name) {
  const size_t tail = 1 + kTokenDigits + kSuffix.size();
  if (name.size() < kPrefix.size() + tail || name.substr(0, kPrefix.size()) != kPrefix)
    return false;
  name.remove_prefix(name.size() - tail);
  return name[0] == '-' && name.find_first_not_of("0123456789abcdef", 1) == 1 + kTokenDigits &&
         name.substr(1 + kTokenDigits) == kSuffix;
}

// A file whose first write never reached the disk is empty, or starts with zeros.
bool StartsLikeASegment(const File& file) {
  const BlockHeader header;
  char start[sizeof header.magic] = {};
  file.ReadUpTo(0, start, sizeof start);
  return std::memcmp(start, header.magic, sizeof start) == 0 ||
         std::all_of(start, start + sizeof start, [](char c) { return c == 0; });
}

void RemoveIfOrphaned(FileSystem& system, const std::string& path) {
  try {
    if (system.TypeOf(path, /*follow_links=*/false) != FileType::kRegular) return;
    const std::unique_ptr<File> file = system.OpenToRead(path);
    if (file->TryLock() && StartsLikeASegment(*file)) system.Remove(path);
  } catch (const Error&) {
    // It is another user's, or another job has just removed it.
  }
}

// Python does not close every session before it exits, so some tables are never destroyed.
class RemovedAtExit {
 public:
  static RemovedAtExit& Get() {
    static RemovedAtExit* const instance = new RemovedAtExit;
    return *instance;
  }
  void Add(const std::string& path) {
    std::lock_guard lock(mutex_);
    creators_[path] = getpid();
  }
  // False if this process is a fork of the one that owns the file.
  bool Forget(const std::string& path) {
    std::lock_guard lock(mutex_);
    const auto entry = creators_.extract(path);
    return entry.empty() || entry.mapped() == getpid();
  }

 private:
  RemovedAtExit() {
    std::atexit([] { Get().RemoveAll(); });
  }
  void RemoveAll() {
    std::lock_guard lock(mutex_);
    for (const auto& [path, creator] : creators_) {
      if (creator == getpid()) unlink(path.c_str());
    }
  }

  ForkSafeMutex mutex_;
  std::map<std::string, pid_t> creators_;
};

}  // namespace

void PrepareScratchDirectory(FileSystem& system, const std::string& directory) {
  system.MakeDirectories(directory);
  for (const std::string& name : system.List(directory)) {
    if (IsScratchName(name)) RemoveIfOrphaned(system, directory + "/" + name);
  }
  CreateScratchFile(system, directory, "probe");
}

std::shared_ptr<File> CreateScratchFile(FileSystem& system, const std::string& directory,
                                        const std::string& label) {
  const auto remove = [&system](File* file) {
    const std::unique_ptr<File> closed_last(file);
    try {
      if (RemovedAtExit::Get().Forget(file->path())) system.Remove(file->path());
    } catch (const std::exception&) {
      // It is unlocked from here on, so the next table that opens the directory removes it.
    }
  };
  // Until it is locked, a job that is starting can take the file for an orphan.
  constexpr int kAttempts = 100;
  for (int attempt = 0; attempt < kAttempts; ++attempt) {
    system.MakeDirectories(directory);  // It may have been cleaned away since it was last used.
    const std::string path = directory + "/" + NewName(label);
    std::shared_ptr<File> file(system.Create(path, Caching::kDirect).release(), remove);
    RemovedAtExit::Get().Add(path);
    if (file->TryLock() && file->IsStillAtPath()) return file;
  }
  Fail(Code::kFailedPrecondition, "Something locks or removes every new file in '", directory,
       "'. Choose another directory.");
}

}  // namespace mxrec
