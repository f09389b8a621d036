#pragma once

#include <linux/aio_abi.h>

#include <cstdint>
#include <memory>
#include <vector>

#include "engine/base/pages.h"

namespace mxrec {

// A queue of Linux's asynchronous I/O, with memory to read into. It is used by raw system calls,
// so it needs no library. One thread at a time.
class AioRing {
 public:
  static constexpr size_t kDepth = 128;

  struct Completion {
    uint64_t tag;
    int64_t result;  // The bytes read, or a negative errno.
  };
  struct GiveBack {
    void operator()(AioRing* ring) const;
  };
  using Lease = std::unique_ptr<AioRing, GiveBack>;

  // A ring with a buffer of `bytes` or more, or null where the system has none to give. Rings are
  // kept for the life of the process, because closing one takes tens of milliseconds.
  static Lease Borrow(size_t bytes);

  char* buffer() const { return buffer_.as<char>(); }
  // Reads that have been queued, and that Wait has not yet returned. At most kDepth.
  size_t pending() const { return queued_.size() + in_flight_; }

  void QueueRead(int descriptor, uint64_t offset, char* data, size_t bytes, uint64_t tag);
  // Starts what is queued, and waits for some reads to end. The result lasts until the next call.
  const std::vector<Completion>& Wait();

 private:
  AioRing();

  aio_context_t context_ = 0;
  Pages buffer_;
  std::vector<iocb> queued_;
  size_t in_flight_ = 0;
  std::vector<Completion> completions_;
  AioRing* next_idle_ = nullptr;
};

}  // namespace mxrec
