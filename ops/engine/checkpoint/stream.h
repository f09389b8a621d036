#pragma once

#include <cstdint>
#include <deque>
#include <future>

#include "engine/base/file.h"
#include "engine/base/pages.h"

namespace mxrec::checkpoint {

// Sequential I/O through a few fixed buffers, which other threads move while the caller works.
// The file may be direct, and outlives the stream. After a throw a stream can only be destroyed.
// A remote file is moved on the caller's thread, which may hold a lock that its client needs.

class OutputStream {
 public:
  explicit OutputStream(File* file);

  void Write(const void* data, size_t bytes);
  // Returns the file's size once it is all on the disk.
  uint64_t Finish();

 private:
  struct Transfer {
    Pages buffer;
    std::future<void> done;  // After `buffer`, so that it is waited for first.
  };

  void Send();
  Pages Await();

  File* file_;
  Pages buffer_;
  size_t used_ = 0;
  uint64_t offset_ = 0;
  std::deque<Transfer> transfers_;
};

class InputStream {
 public:
  InputStream(const File* file, uint64_t bytes);

  uint64_t position() const { return position_; }
  uint64_t remaining() const { return bytes_ - position_; }
  // `bytes` is at most `remaining()`.
  void Read(void* data, size_t bytes);

 private:
  struct Transfer {
    Pages buffer;
    size_t bytes;
    std::future<void> done;
  };

  void Request(Pages buffer);
  void Advance();

  const File* file_;
  uint64_t bytes_;
  uint64_t position_ = 0;
  uint64_t requested_ = 0;
  Pages buffer_;
  size_t filled_ = 0;
  size_t used_ = 0;
  std::deque<Transfer> transfers_;
};

}  // namespace mxrec::checkpoint
