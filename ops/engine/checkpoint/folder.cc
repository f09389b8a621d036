#include "engine/checkpoint/folder.h"

#include <algorithm>
#include <filesystem>
#include <vector>

#include "engine/base/error.h"
#include "engine/base/remote.h"
#include "engine/checkpoint/manifest.h"

namespace mxrec::checkpoint {
namespace {

constexpr std::string_view kSuffix = ".sparse";
// How a remote copy is named until it is whole, where files appear bit by bit.
constexpr std::string_view kPartOfCopy = ".incomplete-";

bool StartsWith(std::string_view text, std::string_view start) {
  return text.substr(0, start.size()) == start;
}

std::string WithoutSuffix(const std::string& name, std::string_view suffix) {
  const size_t length = name.size() - std::min(name.size(), suffix.size());
  return name.substr(length) == suffix ? name.substr(0, length) : name;
}

// Keeps any "..", whose meaning depends on symbolic links.
std::string Absolute(const std::string& path) {
  if (IsRemote(path)) return path;
  std::filesystem::path absolute;
  for (const std::filesystem::path& part : std::filesystem::absolute(path)) {
    if (part != ".") absolute /= part;
  }
  return absolute;
}

std::string ParentOf(const std::string& path) {
  if (IsRemote(path)) return path.substr(0, path.rfind('/'));
  return std::filesystem::path(path).parent_path();
}

// Whether the sorted `names` have a checkpoint called `stem`, in either of TensorFlow's formats.
bool HasCheckpoint(const std::vector<std::string>& names, const std::string& stem) {
  const std::string first_shard = stem + "-00000-of-";
  const auto shard = std::lower_bound(names.begin(), names.end(), first_shard);
  return std::binary_search(names.begin(), names.end(), stem + ".index") ||
         std::binary_search(names.begin(), names.end(), stem) ||
         (shard != names.end() && StartsWith(*shard, first_shard));
}

// Some network file systems have no locks, and there every file counts as unlocked.
bool IsHeldElsewhere(File& file) {
  try {
    return !file.TryLock();
  } catch (const Error& error) {
    if (error.code() != Code::kFailedPrecondition) throw;
    return false;
  }
}

}  // namespace

std::string PlainPath(const std::string& path) {
  constexpr std::string_view kLocal = "file://";
  return StartsWith(path, kLocal) ? path.substr(kLocal.size()) : path;
}

Folder::Folder(const std::string& prefix, FileSystem* file_system)
    : system_(&FileSystem::OrReal(file_system)),
      prefix_(PlainPath(prefix)),
      path_(Absolute(prefix_ + std::string(kSuffix))) {
  if (IsRemote(path_) && !IsRemote(ParentOf(path_))) {
    Fail(Code::kInvalidArgument, "'", prefix,
         "' names no checkpoint inside a directory. Give a "
         "prefix such as '",
         prefix, "/model'.");
  }
}

std::unique_ptr<File> Folder::Create(const std::string& file_name) const {
  // Until the lock is held, another save may take the folder or the file for an orphan.
  for (int attempts_left = 4;; --attempts_left) {
    try {
      system_->MakeDirectories(path_);
      std::unique_ptr<File> file = system_->Create(PathOf(file_name), Caching::kDirect);
      const bool is_held = file->is_remote() ? file->TryLock() : !IsHeldElsewhere(*file);
      if (is_held && file->IsStillAtPath()) return file;
      system_->Remove(file->path());
      Fail(Code::kNotFound, "Another process keeps removing '", file->path(),
           "'. Give each job a directory of its own.");
    } catch (const Error& error) {
      if (error.code() != Code::kNotFound || attempts_left == 0) throw;
    }
  }
}

std::unique_ptr<File> Folder::Open(const std::string& file_name, uint64_t bytes,
                                   Caching caching) const {
  const std::string path = PathOf(file_name);
  if (system_->TypeOf(path) == FileType::kMissing) {
    Fail(Code::kDataLoss, "'", path, "' is missing from checkpoint '", prefix_,
         "'. Copy or move a checkpoint together with its .sparse folder, or use another one.");
  }
  std::unique_ptr<File> file = system_->OpenToRead(path, caching);
  const uint64_t size = file->Size();
  if (size != bytes) {
    Fail(Code::kDataLoss, "'", path, "' is ", size < bytes ? "cut short" : "damaged", ": it has ",
         size, " bytes, and was saved with ", bytes,
         ". Replace it with a whole copy, or use another checkpoint.");
  }
  return file;
}

bool Folder::Adopt(const Folder& source, const std::string& file_name, uint64_t bytes) const {
  const auto is_whole = [&](const std::string& path) {
    return system_->TypeOf(path, false) == FileType::kRegular &&
           system_->OpenToRead(path)->Size() == bytes;
  };
  const std::string from = source.PathOf(file_name), to = PathOf(file_name);
  try {
    if (system_->TypeOf(to, false) != FileType::kMissing) return is_whole(to);
    return is_whole(from) && system_->Link(from, to);
  } catch (const Error& error) {
    if (error.code() != Code::kNotFound) throw;
    return false;
  }
}

void Folder::Sync() const {
  system_->SyncDirectory(path_);
  system_->SyncDirectory(ParentOf(path_));
}

bool Folder::HasFileOf(const std::string& table) const {
  if (!Exists()) return false;
  const std::vector<std::string> names = system_->List(path_);
  return std::any_of(names.begin(), names.end(),
                     [&](const std::string& name) { return TableOfFile(name) == table; });
}

std::string Folder::AbsolutePrefix() const {
  return path_.substr(0, path_.size() - kSuffix.size());
}

std::vector<std::string> Folder::UnusedPaths(const std::set<std::string>& file_names) const {
  if (!Exists()) return {};
  const bool is_remote = IsRemote(path_);
  std::vector<std::string> unused;
  for (const std::string& name : system_->List(path_)) {
    const std::string file = is_remote ? WithoutSuffix(name, kLeaseSuffix) : name;
    const bool is_ours = TableOfFile(file) || (is_remote && StartsWith(name, kPartOfCopy));
    if (!is_ours || file_names.count(file) != 0) continue;
    const std::string path = PathOf(name);
    if (!is_remote && system_->TypeOf(path, false) != FileType::kRegular) continue;
    // The save that holds it may need the others, as the base of an increment.
    if (is_remote ? file != name && Remote::For(path).IsLeased(PathOf(file))
                  : IsHeldElsewhere(*system_->OpenToUpdate(path))) {
      return {};
    }
    unused.push_back(path);
  }
  return unused;
}

void Folder::RemoveAllBut(const std::set<std::string>& file_names) const {
  for (const std::string& path : UnusedPaths(file_names)) system_->Remove(path);
}

std::string Folder::MarkerPath() const {
  return ParentOf(path_) + "/sparse-" + std::filesystem::path(AbsolutePrefix()).filename().string();
}

void Folder::MakeMarker() const {
  const std::filesystem::path prefix = AbsolutePrefix();
  const bool is_of_saved_model =
      prefix.filename() == "variables" && prefix.parent_path().filename() == "variables";
  if (!is_of_saved_model && system_->TypeOf(MarkerPath(), false) == FileType::kMissing) {
    system_->MakeDirectories(MarkerPath());
  }
}

void Folder::RemoveIfEmpty() const {
  // On an object store it may have gone with its last file.
  if (Exists() && !system_->List(path_).empty()) return;
  // The marker first: only this folder leads to it.
  const std::string marker = MarkerPath();
  if (system_->TypeOf(marker, false) == FileType::kDirectory && system_->List(marker).empty()) {
    system_->Remove(marker);
  }
  system_->Remove(path_);
}

void Folder::CollectOrphans() const {
  const std::string parent = ParentOf(path_);
  const std::vector<std::string> names = system_->List(parent);
  std::optional<Error> failure;
  for (const std::string& name : names) {
    const std::string stem = WithoutSuffix(name, kSuffix);
    if (stem == name || HasCheckpoint(names, stem)) continue;
    const Folder orphan(parent + "/" + stem, system_);
    try {
      if (orphan.path_ == path_ || system_->TypeOf(orphan.path_, false) != FileType::kDirectory) {
        continue;
      }
      // In this order: a save unlocks its files only once it has written its index.
      const std::vector<std::string> unused = orphan.UnusedPaths({});
      if (system_->TypeOf(orphan.prefix_ + ".index") != FileType::kMissing) continue;
      for (const std::string& path : unused) system_->Remove(path);
      orphan.RemoveIfEmpty();
    } catch (const Error& error) {
      // Another rank may be collecting too.
      if (error.code() != Code::kNotFound) failure = error;
    }
  }
  if (failure) throw *failure;
}

}  // namespace mxrec::checkpoint
