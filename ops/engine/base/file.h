#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <string>
#include <vector>

namespace mxrec {

class FileSystem;
class RemoteFile;

// Offsets, lengths and addresses of direct I/O that are multiples of this suit every file.
constexpr size_t kDirectAlignment = 4096;

enum class IoCall { kOpen, kRead, kWrite, kSync, kStat, kList, kLink, kRemove, kLock };

enum class Caching {
  kBuffered,
  kDirect,  // Bypasses the page cache where the file system allows it, and is buffered elsewhere.
  kRandom,  // Buffered, for small reads anywhere. A remote file is first copied to a local disk.
};

enum class FileType { kMissing, kRegular, kDirectory, kOther };

// An open regular file. Reads and writes may run on several threads at once, unless it is remote.
// A new remote file is written from front to back, cannot be read, and is complete after Sync.
class File {
 public:
  File(const File&) = delete;
  File& operator=(const File&) = delete;
  ~File();

  const std::string& path() const { return path_; }
  bool is_remote() const { return remote_ != nullptr; }
  int descriptor() const { return descriptor_; }
  // What offsets, lengths and addresses must be multiples of: 1 unless the file is direct.
  size_t alignment() const { return alignment_; }

  // Fills `data`. A file that ends too soon is kDataLoss.
  void Read(uint64_t offset, void* data, size_t bytes) const;
  // Returns how many bytes it read, which is fewer than `bytes` only at the end of the file.
  size_t ReadUpTo(uint64_t offset, void* data, size_t bytes) const;
  // On a throw, part of `data` may have been written.
  void Write(uint64_t offset, const void* data, size_t bytes);
  uint64_t Size() const;
  void Truncate(uint64_t bytes);
  void Sync();
  // Takes an exclusive lock, which lasts until the file is closed or the process dies. False if
  // another File has it, in any process. A new remote file takes a lease instead.
  bool TryLock();
  // False once `path()` has been removed, or names another file.
  bool IsStillAtPath() const;

 private:
  friend class FileSystem;
  File(FileSystem* file_system, std::string path);

  FileSystem* system_;
  std::string path_;
  int descriptor_ = -1;
  size_t alignment_ = 1;
  std::unique_ptr<RemoteFile> remote_;
};

// The engine's one way to the disk, and to the Remote for a path with a scheme. Thread-safe, and
// outlives its files.
//
// A failure is an Error that names the path, the cause and the remedy: kNotFound for a missing
// path, kResourceExhausted for a full disk or too many open files, kDataLoss for a failing device,
// and otherwise kFailedPrecondition.
class FileSystem {
 public:
  // `file_system`, or the real one if that is null.
  static FileSystem& OrReal(FileSystem* file_system);
  virtual ~FileSystem() = default;

  // These refuse anything but a regular file, and do not wait on a FIFO or a device.
  std::unique_ptr<File> OpenToRead(const std::string& path, Caching caching = Caching::kBuffered);
  std::unique_ptr<File> OpenToUpdate(const std::string& path, Caching caching = Caching::kBuffered);
  // To read and write. Fails if `path` is local and exists.
  std::unique_ptr<File> Create(const std::string& path, Caching caching = Caching::kBuffered);

  // With `follow_links` false, a symbolic link is kOther.
  FileType TypeOf(const std::string& path, bool follow_links = true);
  // Sorted names, without "." and "..".
  std::vector<std::string> List(const std::string& directory);
  // Makes the missing parents too. The directory may exist.
  void MakeDirectories(const std::string& path);
  void SyncDirectory(const std::string& path);
  // Makes a hard link, or remotely a copy. False where it cannot, as between two file systems.
  bool Link(const std::string& from, const std::string& to);
  // Removes a file, a link or an empty directory. It may be missing.
  void Remove(const std::string& path);

  // The seam for faults, called before each system call. Returns 0 to let it run, or the errno that
  // it fails with. `bytes` is null but for a read or a write, which lowering it cuts short.
  virtual int Intercept(IoCall /*call*/, const std::string& /*path*/, size_t* /*bytes*/) {
    return 0;
  }

 private:
  std::unique_ptr<File> Open(const std::string& path, int flags, Caching caching);
};

}  // namespace mxrec
