#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "engine/base/error.h"
#include "engine/base/file.h"
#include "engine/base/remote.h"

// Reading the checkpoints that Huawei's Rec SDK writes. See docs/formats.md.
namespace mxrec::checkpoint::rec_sdk {

inline FileSystem& Disk() { return FileSystem::OrReal(nullptr); }

inline bool IsDirectory(const std::string& path) {
  return Disk().TypeOf(path) == FileType::kDirectory;
}

inline bool Exists(const std::string& path) { return Disk().TypeOf(path) != FileType::kMissing; }

template <typename... Parts>
[[noreturn]] void Damaged(const std::string& path, const Parts&... parts) {
  Fail(Code::kDataLoss, "'", path, "' ", parts...,
       ". Replace it with a whole copy, or use another checkpoint.");
}

inline std::unique_ptr<File> OpenFile(const std::string& path,
                                      Caching caching = Caching::kBuffered) {
  if (Disk().TypeOf(path) != FileType::kRegular)
    Damaged(path, "is missing, or is not a plain file");
  return Disk().OpenToRead(path, caching);
}

inline uint64_t SizeOf(const std::string& path) { return OpenFile(path)->Size(); }

inline std::string ReadSmallFile(const std::string& path) {
  constexpr uint64_t kMostBytes = 256 << 20;
  const std::unique_ptr<File> file = OpenFile(path);
  if (file->Size() > kMostBytes) Damaged(path, "is far too large");
  std::string bytes(file->Size(), '\0');
  file->Read(0, bytes.data(), bytes.size());
  return bytes;
}

// The number that is all of `name` between `start` and `end`.
inline std::optional<uint64_t> NumberBetween(std::string_view start, std::string_view name,
                                             std::string_view end = "") {
  if (name.size() <= start.size() + end.size() || name.substr(0, start.size()) != start ||
      name.substr(name.size() - end.size()) != end) {
    return std::nullopt;
  }
  const std::string digits(name.substr(start.size(), name.size() - start.size() - end.size()));
  if (digits.size() > 18 || digits.find_first_not_of("0123456789") != std::string::npos) {
    return std::nullopt;
  }
  return std::stoull(digits);
}

// Some keys of a table, and where their records are.
struct Part {
  std::string keys;  // A file of keys. On SSD each is followed by its record's offset.
  uint64_t count = 0;
  std::vector<std::string> field_files;  // The weights', then each slot's. On SSD one has all.
  bool is_on_ssd = false;
  uint64_t stored = 0;   // How many records those files hold, stale ones too.
  bool is_copy = false;  // It may repeat keys of the parts before it, which then count.
};

}  // namespace mxrec::checkpoint::rec_sdk
