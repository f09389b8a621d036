#include "engine/checkpoint/stream.h"

#include <algorithm>
#include <cstring>

namespace mxrec::checkpoint {
namespace {

constexpr size_t kBufferBytes = size_t{4} << 20;
// Less than a huge page, which the many small files would each have to clear.
constexpr size_t kFirstBufferBytes = size_t{256} << 10;
constexpr size_t kTransfers = 4;
constexpr auto kOnAThread = std::launch::async | std::launch::deferred;  // Where one can start.

}  // namespace

OutputStream::OutputStream(File* file) : file_(file), buffer_(kFirstBufferBytes) {}

void OutputStream::Write(const void* data, size_t bytes) {
  for (const auto* next = static_cast<const char*>(data); bytes > 0;) {
    if (used_ == buffer_.bytes()) Send();
    const size_t count = std::min(bytes, buffer_.bytes() - used_);
    std::memcpy(buffer_.as<char>() + used_, next, count);
    used_ += count;
    next += count;
    bytes -= count;
  }
}

void OutputStream::Send() {
  if (file_->is_remote()) {
    file_->Write(offset_, buffer_.as<char>(), used_);
    offset_ += std::exchange(used_, 0);
    if (buffer_.bytes() < kBufferBytes) buffer_ = Pages(kBufferBytes);
    return;
  }
  Pages next = transfers_.size() == kTransfers ? Await() : Pages();
  if (next.bytes() < kBufferBytes) next = Pages(kBufferBytes);
  Transfer& transfer = transfers_.emplace_back();
  transfer.buffer = std::exchange(buffer_, std::move(next));
  transfer.done =
      std::async(kOnAThread, &File::Write, file_, offset_, transfer.buffer.as<char>(), used_);
  offset_ += std::exchange(used_, 0);
}

Pages OutputStream::Await() {
  transfers_.front().done.get();
  Pages buffer = std::move(transfers_.front().buffer);
  transfers_.pop_front();
  return buffer;
}

uint64_t OutputStream::Finish() {
  while (!transfers_.empty()) Await();
  const size_t padded = RoundUp(used_, file_->alignment());
  file_->Write(offset_, buffer_.as<char>(), padded);
  if (padded != used_) file_->Truncate(offset_ + used_);
  file_->Sync();
  return offset_ + used_;
}

InputStream::InputStream(const File* file, uint64_t bytes) : file_(file), bytes_(bytes) {}

void InputStream::Request(Pages buffer) {
  const size_t bytes = std::min<uint64_t>(kBufferBytes, bytes_ - requested_);
  const size_t padded = RoundUp(bytes, kDirectAlignment);
  Transfer& transfer = transfers_.emplace_back();
  transfer.buffer = buffer.bytes() >= padded ? std::move(buffer) : Pages(padded);
  transfer.bytes = bytes;
  const auto read = [file = file_, offset = requested_, data = transfer.buffer.as<char>(), bytes,
                     padded] {
    // A file that has shrunk gets File::Read's error.
    if (file->ReadUpTo(offset, data, padded) < bytes) file->Read(offset, data, padded);
  };
  const bool reads_ahead = bytes_ > kBufferBytes && !file_->is_remote();
  transfer.done = std::async(reads_ahead ? kOnAThread : std::launch::deferred, read);
  requested_ += bytes;
}

void InputStream::Advance() {
  const size_t most = file_->is_remote() ? 1 : kTransfers;
  while (transfers_.size() < most && requested_ < bytes_) Request(std::move(buffer_));
  transfers_.front().done.get();
  buffer_ = std::move(transfers_.front().buffer);
  filled_ = transfers_.front().bytes;
  used_ = 0;
  transfers_.pop_front();
}

void InputStream::Read(void* data, size_t bytes) {
  position_ += bytes;
  for (auto* next = static_cast<char*>(data); bytes > 0;) {
    if (used_ == filled_) Advance();
    const size_t count = std::min(bytes, filled_ - used_);
    std::memcpy(next, buffer_.as<char>() + used_, count);
    used_ += count;
    next += count;
    bytes -= count;
  }
}

}  // namespace mxrec::checkpoint
