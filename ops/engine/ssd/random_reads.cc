#include "engine/ssd/random_reads.h"

#include <algorithm>
#include <atomic>
#include <numeric>

#include "engine/ssd/aio_ring.h"
#include "engine/ssd/worker.h"

namespace mxrec {
namespace {

constexpr size_t kSharedReadBytes = size_t{16} << 10;
constexpr size_t kMostGapBytes = 4096;
constexpr size_t kRingBytes = AioRing::kDepth * kSharedReadBytes;
constexpr size_t kLeastDepth = 8;
constexpr size_t kMostThreads = 16, kSpansPerThread = 16;

// One read, which covers the records [first, end).
struct BlockSpan {
  const File* file;
  uint64_t offset;
  size_t bytes;
  size_t first, end;
};

class SpanReads {
 public:
  SpanReads(const RecordFormat& format, const std::vector<RecordRead>& reads)
      : format_(format),
        reads_(reads),
        span_bytes_(std::max<size_t>(
            kSharedReadBytes, RoundUp(format.bytes(), kDirectAlignment) + kDirectAlignment)) {}

  std::vector<BlockSpan> Spans() const {
    std::vector<BlockSpan> spans;
    spans.reserve(reads_.size());
    for (size_t i = 0; i < reads_.size(); ++i) {
      const RecordRead& read = reads_[i];
      const size_t unit = read.file->alignment();
      const uint64_t from = read.offset / unit * unit;
      const uint64_t to = RoundUp(read.offset + format_.bytes(), unit);
      BlockSpan* last = spans.empty() ? nullptr : &spans.back();
      if (last != nullptr && last->file == read.file && to - last->offset <= span_bytes_ &&
          from <= last->offset + last->bytes + kMostGapBytes) {
        last->bytes = to - last->offset;
        last->end = i + 1;
      } else {
        spans.push_back({read.file, from, to - from, i, i + 1});
      }
    }
    return spans;
  }

  // Returns the spans that did not come back whole, or all if the system has no asynchronous I/O.
  std::vector<BlockSpan> ReadWithAio(FileSystem& system,
                                     const std::vector<BlockSpan>& spans) const {
    const size_t depth = std::max(kRingBytes / span_bytes_, kLeastDepth);
    const AioRing::Lease ring = AioRing::Borrow(depth * span_bytes_);
    if (!ring) return spans;
    std::vector<BlockSpan> failed;
    std::vector<size_t> free_slots(depth), span_in_slot(depth);
    std::iota(free_slots.rbegin(), free_slots.rend(), 0);
    for (size_t next = 0; next < spans.size() || ring->pending() > 0;) {
      for (; next < spans.size() && !free_slots.empty(); ++next) {
        const BlockSpan& span = spans[next];
        size_t bytes = span.bytes;
        if (system.Intercept(IoCall::kRead, span.file->path(), &bytes) != 0) {
          failed.push_back(span);
          continue;
        }
        const size_t slot = free_slots.back();
        free_slots.pop_back();
        span_in_slot[slot] = next;
        ring->QueueRead(span.file->descriptor(), span.offset, ring->buffer() + slot * span_bytes_,
                        bytes, slot);
      }
      for (const auto [slot, result] : ring->Wait()) {
        const BlockSpan& span = spans[span_in_slot[slot]];
        if (result != static_cast<int64_t>(span.bytes) ||
            Deliver(span, ring->buffer() + slot * span_bytes_) != span.end) {
          failed.push_back(span);
        }
        free_slots.push_back(slot);
      }
    }
    return failed;
  }

  void ReadWithThreads(const std::vector<BlockSpan>& spans) const {
    std::atomic<size_t> next{0};
    const auto work = [&] {
      const Pages buffer(span_bytes_);
      for (size_t i; (i = next++) < spans.size();) {
        const BlockSpan& span = spans[i];
        ReadSegment(*span.file, span.offset, buffer.as<char>(), span.bytes);
        const size_t stop = Deliver(span, buffer.as<char>());
        if (stop != span.end) FailDamaged(span.file->path(), reads_[stop].offset);
      }
    };
    std::deque<Worker> helpers;
    std::vector<std::shared_ptr<Job>> jobs;
    while (jobs.size() + 1 < std::min(spans.size() / kSpansPerThread, kMostThreads)) {
      jobs.push_back(helpers.emplace_back("mxrec-ssd-read").Post(work));
    }
    work();
    for (const auto& job : jobs) {
      if (const std::optional<Error>& error = job->Wait()) throw *error;
    }
  }

 private:
  // Copies out the span's records, up to the first that is damaged. Returns where it stopped.
  size_t Deliver(const BlockSpan& span, const char* data) const {
    for (size_t i = span.first; i < span.end; ++i) {
      const char* stored = data + (reads_[i].offset - span.offset);
      if (RecordFormat::KeyOf(stored) != reads_[i].key || !format_.IsWhole(stored)) return i;
      format_.Unpack(stored, reads_[i].record);
    }
    return span.end;
  }

  const RecordFormat& format_;
  const std::vector<RecordRead>& reads_;
  size_t span_bytes_;
};

}  // namespace

size_t ReadRecords(FileSystem& system, const RecordFormat& format,
                   const std::vector<RecordRead>& reads, ReadMethod method) {
  const SpanReads span_reads(format, reads);
  std::vector<BlockSpan> spans = span_reads.Spans();
  const size_t count = spans.size();
  // What fails here is tried once more by a plain read, which knows how to report it.
  if (count > 0 && method == ReadMethod::kAioIfPresent)
    spans = span_reads.ReadWithAio(system, spans);
  if (!spans.empty()) span_reads.ReadWithThreads(spans);
  return count;
}

}  // namespace mxrec
