#pragma once

#include <algorithm>
#include <cerrno>
#include <cstdint>
#include <cstdlib>
#include <filesystem>
#include <mutex>
#include <optional>
#include <stdexcept>
#include <string>

#include "engine/base/file.h"

namespace mxrec {

// The real file system, until it is told to fail. Thread-safe.
class FaultyFileSystem : public FileSystem {
 public:
  // Fails `count` calls with `error`, after letting `n` more through.
  void FailCall(int64_t n, int error = EIO, int64_t count = 1) {
    std::lock_guard lock(mutex_);
    first_failure_ = calls_ + n;
    failures_ = count;
    error_ = error;
  }
  // Fails every call of this kind.
  void FailAll(IoCall call, int error = EIO) {
    std::lock_guard lock(mutex_);
    broken_ = call;
    error_ = error;
  }
  // The disk is full once `bytes` more are written. The write that fills it is cut short.
  void FillAfter(uint64_t bytes) {
    std::lock_guard lock(mutex_);
    room_ = bytes;
  }
  void Heal() {
    std::lock_guard lock(mutex_);
    failures_ = 0;
    broken_.reset();
    room_.reset();
  }

  // Since construction.
  int64_t faults() const { return Locked(faults_); }

  int Intercept(IoCall call, const std::string&, size_t* bytes) override {
    std::lock_guard lock(mutex_);
    const int64_t since_first = calls_++ - first_failure_;
    if (broken_ == call || (since_first >= 0 && since_first < failures_)) return ++faults_, error_;
    if (call != IoCall::kWrite || bytes == nullptr) return 0;
    if (room_) {
      // Whole blocks only, as on a disk, so that what is left of a direct write stays aligned.
      if (*bytes > *room_) *bytes = *room_ / kDirectAlignment * kDirectAlignment;
      if (*bytes == 0) return ++faults_, ENOSPC;
      *room_ -= *bytes;
    }
    return 0;
  }

 private:
  int64_t Locked(const int64_t& value) const {
    std::lock_guard lock(mutex_);
    return value;
  }

  mutable std::mutex mutex_;
  int64_t calls_ = 0, faults_ = 0;
  int64_t first_failure_ = 0, failures_ = 0;
  int error_ = EIO;
  std::optional<IoCall> broken_;
  std::optional<uint64_t> room_;
};

// A new directory, removed with all that it holds.
class TemporaryDirectory {
 public:
  explicit TemporaryDirectory(const std::string& root = std::filesystem::temp_directory_path())
      : path_(root + "/mxrec-test-XXXXXX") {
    if (mkdtemp(path_.data()) == nullptr) throw std::runtime_error("Cannot make " + path_);
  }
  TemporaryDirectory(const TemporaryDirectory&) = delete;
  ~TemporaryDirectory() {
    std::error_code ignored;
    std::filesystem::remove_all(path_, ignored);
  }

  const std::string& path() const { return path_; }
  std::string operator/(const std::string& name) const { return path_ + "/" + name; }

 private:
  std::string path_;
};

}  // namespace mxrec
