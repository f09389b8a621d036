#pragma once

#include <memory>
#include <set>
#include <string>
#include <vector>

#include "engine/base/file.h"

namespace mxrec::checkpoint {

// `path` without any "file://".
std::string PlainPath(const std::string& path);

// `<prefix>.sparse`, which holds the files of all the tables of one checkpoint.
//
// A file is locked from its creation until a manifest lists it, and a locked file is never removed.
// So saves by several threads or processes into one directory leave each other alone. On a remote
// file system the lock is a lease, and nothing here needs a rename.
class Folder {
 public:
  // `file_system` is null for the real one.
  Folder(const std::string& prefix, FileSystem* file_system);

  const std::string& prefix() const { return prefix_; }
  std::string AbsolutePrefix() const;
  const std::string& path() const { return path_; }
  std::string PathOf(const std::string& file_name) const { return path_ + "/" + file_name; }
  FileSystem& system() const { return *system_; }

  // Makes the folder if need be. The file is direct, and locked until it is closed.
  std::unique_ptr<File> Create(const std::string& file_name) const;
  // Opens a file that a manifest lists. One that is missing, or has another size, is kDataLoss.
  std::unique_ptr<File> Open(const std::string& file_name, uint64_t bytes, Caching caching) const;
  // Gives this folder a hard link to `source`'s file, or remotely a copy. False if it cannot, or
  // that one is not whole.
  bool Adopt(const Folder& source, const std::string& file_name, uint64_t bytes) const;
  // Makes the names of its files durable.
  void Sync() const;

  // Makes the empty folder `sparse-<prefix's name>` beside this one, by which Rec SDK's programs
  // find their checkpoints. Whatever has that name already is left alone.
  void MakeMarker() const;

  bool Exists() const { return system_->TypeOf(path_) == FileType::kDirectory; }
  bool HasFileOf(const std::string& table) const;

  // These touch only files that are named as ours are, and do nothing while one is locked.
  void RemoveAllBut(const std::set<std::string>& file_names) const;
  // Empties and removes the folders beside this one whose TensorFlow checkpoint is gone, and their
  // markers if those are empty.
  void CollectOrphans() const;

 private:
  // Our files that are not among `file_names`. None if one of them is locked.
  std::vector<std::string> UnusedPaths(const std::set<std::string>& file_names) const;
  std::string MarkerPath() const;
  void RemoveIfEmpty() const;

  FileSystem* system_;
  std::string prefix_;
  std::string path_;  // Absolute.
};

}  // namespace mxrec::checkpoint
