#include "engine/base/file.h"

#include <dirent.h>
#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstdio>
#include <system_error>

#include "engine/base/error.h"
#include "engine/base/remote.h"

namespace mxrec {
namespace {

[[noreturn]] void FailIo(const std::string& action, const std::string& path, int error) {
  Code code = Code::kFailedPrecondition;
  const char* remedy = "Check the path and the file system that holds it.";
  switch (error) {
    case ENOENT:
      code = Code::kNotFound;
      remedy = "Check the path, and that nothing has moved or deleted it.";
      break;
    case ENOSPC:
    case EDQUOT:
    case EFBIG:
      code = Code::kResourceExhausted;
      remedy = "Free some space there, or use a larger disk, and try again.";
      break;
    case EMFILE:
    case ENFILE:
      code = Code::kResourceExhausted;
      remedy = "Raise the limit on open files (ulimit -n).";
      break;
    case EIO:
      code = Code::kDataLoss;
      remedy = "Check the disk and the system log, and try again.";
      break;
    case EACCES:
    case EPERM:
    case EROFS:
      remedy = "Give this user access to it, or choose another directory.";
      break;
  }
  Fail(code, "Cannot ", action, " '", path, "': ", std::generic_category().message(error), ". ",
       remedy);
}

// Runs a system call behind the seam, again if a signal interrupts it. Failure is -1, with errno.
template <typename Call>
auto Attempt(FileSystem* system, IoCall call, const std::string& path, Call run,
             size_t* bytes = nullptr) -> decltype(run()) {
  if (path.find('\0') != std::string::npos) {
    Fail(Code::kInvalidArgument, "The path that starts with '", path.c_str(),
         "' holds a NUL character. Remove it.");
  }
  if (const int error = system->Intercept(call, path, bytes)) {
    errno = error;
    return -1;
  }
  for (;;) {
    const auto result = run();
    if (result != -1 || errno != EINTR) return result;
  }
}

// Switches a file to direct I/O and returns its alignment, or 1 if it stays buffered.
size_t MakeDirect(int descriptor) {
  size_t alignment = kDirectAlignment;
#ifdef STATX_DIOALIGN
  struct statx facts{};
  if (statx(descriptor, "", AT_EMPTY_PATH, STATX_DIOALIGN, &facts) == 0 &&
      (facts.stx_mask & STATX_DIOALIGN) != 0) {
    if (facts.stx_dio_offset_align == 0) return 1;
    alignment = std::max(facts.stx_dio_offset_align, facts.stx_dio_mem_align);
    if (alignment > kDirectAlignment) return 1;
  }
#endif
  return fcntl(descriptor, F_SETFL, O_DIRECT) == 0 ? alignment : 1;
}

[[noreturn]] void FailRemote(const char* action, const std::string& path) {
  Fail(Code::kFailedPrecondition, "Cannot ", action, " '", path,
       "': a remote file is written once, from front to back. Use a local directory.");
}

std::string SchemeOf(const std::string& path) {
  return IsRemote(path) ? path.substr(0, path.find(':')) : "";
}

}  // namespace

File::File(FileSystem* file_system, std::string path)
    : system_(file_system), path_(std::move(path)) {}

File::~File() {
  if (descriptor_ >= 0) close(descriptor_);
}

size_t File::ReadUpTo(uint64_t offset, void* data, size_t bytes) const {
  if (remote_) return remote_->ReadUpTo(offset, data, bytes);
  size_t done = 0;
  // A direct read stops off its alignment only at the end of the file.
  while (done < bytes && done % alignment_ == 0) {
    size_t count = bytes - done;
    const auto read = [&] {
      return pread(descriptor_, static_cast<char*>(data) + done, count, offset + done);
    };
    const ssize_t result = Attempt(system_, IoCall::kRead, path_, read, &count);
    if (result < 0) FailIo("read", path_, errno);
    if (result == 0) break;
    done += result;
  }
  return done;
}

void File::Read(uint64_t offset, void* data, size_t bytes) const {
  if (ReadUpTo(offset, data, bytes) < bytes) {
    Fail(Code::kDataLoss, "'", path_, "' is cut short: it ends before byte ", offset + bytes,
         ". Replace it with a whole copy, or restore from another checkpoint.");
  }
}

void File::Write(uint64_t offset, const void* data, size_t bytes) {
  if (remote_) {
    if (offset != remote_->Size()) FailRemote("write into", path_);
    return remote_->Append(data, bytes);
  }
  for (size_t done = 0; done < bytes;) {
    size_t count = bytes - done;
    const auto write = [&] {
      return pwrite(descriptor_, static_cast<const char*>(data) + done, count, offset + done);
    };
    const ssize_t result = Attempt(system_, IoCall::kWrite, path_, write, &count);
    if (result < 0) FailIo("write", path_, errno);
    done += result;
    if (result == 0 || (done < bytes && done % alignment_ != 0)) FailIo("write", path_, ENOSPC);
  }
}

uint64_t File::Size() const {
  if (remote_) return remote_->Size();
  struct stat facts{};
  if (Attempt(system_, IoCall::kStat, path_, [&] { return fstat(descriptor_, &facts); }) != 0) {
    FailIo("find the size of", path_, errno);
  }
  return facts.st_size;
}

void File::Truncate(uint64_t bytes) {
  if (remote_) FailRemote("resize", path_);
  if (Attempt(system_, IoCall::kWrite, path_, [&] { return ftruncate(descriptor_, bytes); }) != 0) {
    FailIo("resize", path_, errno);
  }
}

void File::Sync() {
  if (remote_) return remote_->Close();
  if (Attempt(system_, IoCall::kSync, path_, [&] { return fdatasync(descriptor_); }) != 0) {
    FailIo("flush", path_, errno);
  }
}

bool File::TryLock() {
  if (remote_) {
    remote_->Lease();
    return true;
  }
  const auto lock = [&] { return flock(descriptor_, LOCK_EX | LOCK_NB); };
  if (Attempt(system_, IoCall::kLock, path_, lock) == 0) return true;
  if (errno != EWOULDBLOCK) FailIo("lock", path_, errno);
  return false;
}

bool File::IsStillAtPath() const {
  if (remote_) return true;
  struct stat opened{}, named{};
  return fstat(descriptor_, &opened) == 0 && stat(path_.c_str(), &named) == 0 &&
         opened.st_dev == named.st_dev && opened.st_ino == named.st_ino;
}

FileSystem& FileSystem::OrReal(FileSystem* file_system) {
  static FileSystem* const real = new FileSystem;  // Tables may outlive static destructors.
  return file_system != nullptr ? *file_system : *real;
}

std::unique_ptr<File> FileSystem::Open(const std::string& path, int flags, Caching caching) {
  std::unique_ptr<File> file(new File(this, path));
  if (IsRemote(path)) {
    Remote& remote = Remote::For(path);
    if (flags & O_CREAT) {
      file->remote_ = remote.Create(path);
    } else if (flags != O_RDONLY) {
      FailRemote("update", path);
    } else if (caching == Caching::kRandom) {
      file->descriptor_ = remote.Download(path);
    } else {
      file->remote_ = remote.OpenToRead(path);
    }
    return file;
  }
  file->descriptor_ = Attempt(this, IoCall::kOpen, path, [&] {
    return open(path.c_str(), flags | O_CLOEXEC | O_NONBLOCK | O_NOCTTY, 0666);
  });
  if (file->descriptor_ < 0) FailIo(flags & O_CREAT ? "create" : "open", path, errno);
  struct stat facts{};
  if (fstat(file->descriptor_, &facts) != 0) FailIo("open", path, errno);
  if (!S_ISREG(facts.st_mode)) {
    Fail(Code::kFailedPrecondition, "Cannot open '", path,
         "': it is not a regular file. Check the path, or put the file back.");
  }
  fcntl(file->descriptor_, F_SETFL, 0);
  if (caching == Caching::kDirect) file->alignment_ = MakeDirect(file->descriptor_);
  return file;
}

std::unique_ptr<File> FileSystem::OpenToRead(const std::string& path, Caching caching) {
  return Open(path, O_RDONLY, caching);
}

std::unique_ptr<File> FileSystem::OpenToUpdate(const std::string& path, Caching caching) {
  return Open(path, O_RDWR, caching);
}

std::unique_ptr<File> FileSystem::Create(const std::string& path, Caching caching) {
  return Open(path, O_RDWR | O_CREAT | O_EXCL, caching);
}

FileType FileSystem::TypeOf(const std::string& path, bool follow_links) {
  if (IsRemote(path)) return Remote::For(path).TypeOf(path);
  struct stat facts{};
  const auto inspect = [&] { return (follow_links ? stat : lstat)(path.c_str(), &facts); };
  if (Attempt(this, IoCall::kStat, path, inspect) != 0) {
    if (errno == ENOENT || errno == ENOTDIR) return FileType::kMissing;
    FailIo("inspect", path, errno);
  }
  if (S_ISREG(facts.st_mode)) return FileType::kRegular;
  return S_ISDIR(facts.st_mode) ? FileType::kDirectory : FileType::kOther;
}

std::vector<std::string> FileSystem::List(const std::string& directory) {
  if (IsRemote(directory)) return Remote::For(directory).List(directory);
  std::unique_ptr<DIR, int (*)(DIR*)> stream(nullptr, closedir);
  const auto open_stream = [&] {
    stream.reset(opendir(directory.c_str()));
    return stream ? 0 : -1;
  };
  if (Attempt(this, IoCall::kList, directory, open_stream) != 0) FailIo("list", directory, errno);
  std::vector<std::string> names;
  for (;;) {
    errno = 0;
    const dirent* entry = readdir(stream.get());
    if (entry == nullptr) break;
    const std::string name = entry->d_name;
    if (name != "." && name != "..") names.push_back(name);
  }
  if (errno != 0) FailIo("list", directory, errno);
  std::sort(names.begin(), names.end());
  return names;
}

void FileSystem::MakeDirectories(const std::string& path) {
  if (IsRemote(path)) return Remote::For(path).MakeDirectories(path);
  if (TypeOf(path) == FileType::kDirectory) return;
  for (size_t end = 0; end != std::string::npos;) {
    end = path.find('/', end + 1);
    const std::string part = path.substr(0, end);
    if (TypeOf(part) == FileType::kDirectory) continue;
    if (Attempt(this, IoCall::kOpen, part, [&] { return mkdir(part.c_str(), 0777); }) == 0)
      continue;
    const int error = errno;
    if (error != EEXIST) FailIo("make the directory", part, error);
    if (TypeOf(part) != FileType::kDirectory) FailIo("make the directory", part, ENOTDIR);
  }
}

void FileSystem::SyncDirectory(const std::string& path) {
  if (IsRemote(path)) return;
  File directory(this, path);
  const auto sync = [&] {
    if (directory.descriptor_ < 0) {
      directory.descriptor_ = open(path.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    }
    return directory.descriptor_ < 0 ? -1 : fsync(directory.descriptor_);
  };
  // EINVAL: this file system does not flush directories.
  if (Attempt(this, IoCall::kSync, path, sync) != 0 && errno != EINVAL)
    FailIo("flush", path, errno);
}

bool FileSystem::Link(const std::string& from, const std::string& to) {
  if (SchemeOf(from) != SchemeOf(to)) return false;
  if (IsRemote(to)) {
    Remote::For(to).Copy(from, to);
    return true;
  }
  if (Attempt(this, IoCall::kLink, to, [&] { return link(from.c_str(), to.c_str()); }) == 0) {
    return true;
  }
  const int error = errno;
  for (const int impossible : {EXDEV, EPERM, EMLINK, EOPNOTSUPP, ENOSYS}) {
    if (error == impossible) return false;
  }
  FailIo("link '" + from + "' as", to, error);
}

void FileSystem::Remove(const std::string& path) {
  if (IsRemote(path)) return Remote::For(path).Remove(path);
  if (Attempt(this, IoCall::kRemove, path, [&] { return std::remove(path.c_str()); }) != 0 &&
      errno != ENOENT) {
    FailIo("remove", path, errno);
  }
}

}  // namespace mxrec
