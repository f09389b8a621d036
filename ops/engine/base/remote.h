#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "engine/base/file.h"

namespace mxrec {

// Whether `path` starts with a scheme, such as "s3://".
bool IsRemote(std::string_view path);

// A remote file has no lock that ends with its process. It has a lease: an empty file of its name
// and this suffix, which its holder keeps writing again.
constexpr std::string_view kLeaseSuffix = ".lock";

// A file that is open to read, or else to write once from front to back. One thread at a time.
class RemoteFile {
 public:
  // Gives up its lease.
  virtual ~RemoteFile() = default;

  virtual uint64_t Size() = 0;
  virtual size_t ReadUpTo(uint64_t offset, void* data, size_t bytes) = 0;
  virtual void Append(const void* data, size_t bytes) = 0;
  // Only now is it sure to be there.
  virtual void Close() = 0;
  virtual void Lease() = 0;
};

// The file systems that paths with a scheme lead to. The engine has no client of its own: whoever
// hosts it installs one. Thread-safe. A failure is an Error: kNotFound, or else kInternal.
class Remote {
 public:
  // `remote` is never destroyed. Null takes it away.
  static void Install(Remote* remote);
  static bool IsInstalled();
  // Throws if there is none.
  static Remote& For(const std::string& path);

  virtual std::unique_ptr<RemoteFile> OpenToRead(const std::string& path) = 0;
  virtual std::unique_ptr<RemoteFile> Create(const std::string& path) = 0;
  // The descriptor of a local copy that has no name. The caller closes it.
  virtual int Download(const std::string& path) = 0;
  virtual FileType TypeOf(const std::string& path) = 0;
  virtual std::vector<std::string> List(const std::string& directory) = 0;
  virtual void MakeDirectories(const std::string& path) = 0;
  virtual void Copy(const std::string& from, const std::string& to) = 0;
  virtual void Remove(const std::string& path) = 0;
  // Whether the file at `path` has a lease that has not run out.
  virtual bool IsLeased(const std::string& path) = 0;

 protected:
  ~Remote() = default;
};

}  // namespace mxrec
