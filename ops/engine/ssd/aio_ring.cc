#include "engine/ssd/aio_ring.h"

#include <sys/syscall.h>
#include <unistd.h>

#include <cerrno>
#include <mutex>
#include <utility>

#include "engine/base/error.h"
#include "engine/base/fork.h"

namespace mxrec {
namespace {

ForkSafeMutex idle_mutex;
AioRing* idle = nullptr;

}  // namespace

AioRing::AioRing() {
  queued_.reserve(kDepth);
  completions_.reserve(kDepth);
}

AioRing::Lease AioRing::Borrow(size_t bytes) {
  Lease ring;
  {
    std::lock_guard lock(idle_mutex);
    if (idle != nullptr) ring.reset(std::exchange(idle, idle->next_idle_));
  }
  if (!ring) {
    std::unique_ptr<AioRing> fresh(new AioRing);
    if (syscall(SYS_io_setup, kDepth, &fresh->context_) != 0) return nullptr;
    ring.reset(fresh.release());
  }
  if (ring->buffer_.bytes() < bytes) ring->buffer_ = Pages(bytes);
  return ring;
}

void AioRing::GiveBack::operator()(AioRing* ring) const {
  if (ring->pending() > 0) {
    syscall(SYS_io_destroy, ring->context_);  // Waits, so nothing writes to the buffer afterwards.
    delete ring;
    return;
  }
  std::lock_guard lock(idle_mutex);
  ring->next_idle_ = std::exchange(idle, ring);
}

void AioRing::QueueRead(int descriptor, uint64_t offset, char* data, size_t bytes, uint64_t tag) {
  iocb& request = queued_.emplace_back();
  request.aio_data = tag;
  request.aio_lio_opcode = IOCB_CMD_PREAD;
  request.aio_fildes = descriptor;
  request.aio_buf = reinterpret_cast<uintptr_t>(data);
  request.aio_nbytes = bytes;
  request.aio_offset = offset;
}

const std::vector<AioRing::Completion>& AioRing::Wait() {
  completions_.clear();
  iocb* requests[kDepth];
  for (size_t i = 0; i < queued_.size(); ++i) requests[i] = &queued_[i];
  for (size_t next = 0; next < queued_.size();) {
    const long started = syscall(SYS_io_submit, context_, queued_.size() - next, requests + next);
    if (started > 0) {
      next += started;
      in_flight_ += started;
    } else {
      completions_.push_back({queued_[next++].aio_data, -errno});
    }
  }
  queued_.clear();
  if (in_flight_ == 0) return completions_;

  // Waking for a quarter of them keeps the queue deep, at a few system calls for many reads.
  io_event events[kDepth];
  long ended;
  do {
    ended = syscall(SYS_io_getevents, context_, (in_flight_ + 3) / 4, kDepth, events, nullptr);
  } while (ended < 0 && errno == EINTR);
  if (ended < 0) Fail(Code::kInternal, "Waiting for reads failed with errno ", errno, ".");
  in_flight_ -= ended;
  for (long i = 0; i < ended; ++i) completions_.push_back({events[i].data, events[i].res});
  return completions_;
}

}  // namespace mxrec
