#include "engine/checkpoint/folder.h"

#include <algorithm>
#include <filesystem>
#include <vector>

#include "engine/base/error.h"
#include "engine/checkpoint/manifest.h"

namespace mxrec::checkpoint {
namespace {

constexpr std::string_view kSuffix = ".sparse";

bool StartsWith(std::string_view text, std::string_view start) {
  return text.substr(0, start.size()) == start;
}

// Keeps any "..", whose meaning depends on symbolic links.
std::string Absolute(const std::string& path) {
  std::filesystem::path absolute;
  for (const std::filesystem::path& part : std::filesystem::absolute(path)) {
    if (part != ".") absolute /= part;
  }
  return absolute;
}

std::string ParentOf(const std::string& path) { return std::filesystem::path(path).parent_path(); }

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

std::string LocalPath(const std::string& path) {
  constexpr std::string_view kLocal = "file://";
  if (StartsWith(path, kLocal)) return path.substr(kLocal.size());
  const size_t scheme = path.find("://");
  if (scheme != std::string::npos && path.find('/') > scheme) {
    Fail(Code::kInvalidArgument, "Tables cannot be saved to or read from '", path,
         "', which is not on a mounted file system. Use a local or mounted directory as model_dir, "
         "and copy checkpoints to and from ",
         path.substr(0, scheme + 3), " together with their .sparse folders.");
  }
  return path;
}

Folder::Folder(const std::string& prefix, FileSystem* file_system)
    : system_(&FileSystem::OrReal(file_system)),
      prefix_(LocalPath(prefix)),
      path_(Absolute(prefix_ + std::string(kSuffix))) {}

std::unique_ptr<File> Folder::Create(const std::string& file_name) const {
  // Until the lock is held, another save may take the folder or the file for an orphan.
  for (int attempts_left = 4;; --attempts_left) {
    try {
      system_->MakeDirectories(path_);
      std::unique_ptr<File> file = system_->Create(PathOf(file_name), Caching::kDirect);
      if (!IsHeldElsewhere(*file) && file->IsStillAtPath()) return file;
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

bool Folder::IsLocked(const std::string& path) const {
  return IsHeldElsewhere(*system_->OpenToUpdate(path));
}

void Folder::RemoveAllBut(const std::set<std::string>& file_names) const {
  if (!Exists()) return;
  std::vector<std::string> unwanted;
  for (const std::string& name : system_->List(path_)) {
    if (!TableOfFile(name) || file_names.count(name) != 0) continue;
    const std::string path = PathOf(name);
    if (system_->TypeOf(path, false) != FileType::kRegular) continue;
    // The save that holds it may need the others, as the base of an increment.
    if (IsLocked(path)) return;
    unwanted.push_back(path);
  }
  for (const std::string& path : unwanted) system_->Remove(path);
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
  if (!system_->List(path_).empty()) return;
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
    const size_t length = name.size() - std::min(name.size(), kSuffix.size());
    const std::string stem = name.substr(0, length);
    if (name.substr(length) != kSuffix || HasCheckpoint(names, stem)) continue;
    const Folder orphan(parent + "/" + stem, system_);
    try {
      if (orphan.path_ == path_ || system_->TypeOf(orphan.path_, false) != FileType::kDirectory ||
          system_->TypeOf(orphan.prefix_ + ".index") != FileType::kMissing) {
        continue;
      }
      orphan.RemoveAllBut({});
      orphan.RemoveIfEmpty();
    } catch (const Error& error) {
      // Another rank may be collecting too.
      if (error.code() != Code::kNotFound) failure = error;
    }
  }
  if (failure) throw *failure;
}

}  // namespace mxrec::checkpoint
