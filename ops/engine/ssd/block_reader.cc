#include "engine/ssd/block_reader.h"

namespace mxrec {
namespace {

constexpr size_t kBlocksAhead = 3;

bool HasLive(const Segment& segment, uint32_t first, uint32_t end) {
  while (first < end && !segment.IsLive(first)) {
    first = segment.live_bits[first / 64] == 0 ? (first | 63) + 1 : first + 1;
  }
  return first < end;
}

}  // namespace

BlockReader::BlockReader(std::vector<std::shared_ptr<Segment>> segments, Worker* worker,
                         BufferPool* buffers)
    : segments_(std::move(segments)), worker_(*worker), buffers_(*buffers) {
  Request();
}

BlockReader::~BlockReader() {
  for (const Read& read : reads_) read.job->Cancel();
}

void BlockReader::Request() {
  while (reads_.size() < kBlocksAhead && next_segment_ < segments_.size()) {
    const std::shared_ptr<Segment>& segment = segments_[next_segment_];
    if (next_slot_ >= segment->written) {
      ++next_segment_;
      next_slot_ = 0;
      continue;
    }
    const uint32_t end = std::min(next_slot_ + segment->block_records, segment->written);
    if (HasLive(*segment, next_slot_, end)) {
      const Block block{segment, next_slot_, end, buffers_.Take(segment->block_bytes)};
      const auto read = [file = segment->file, buffer = block.buffer, offset = block.offset(),
                         bytes = block.bytes()] {
        ReadSegment(*file, offset, buffer->as<char>(), bytes);
      };
      reads_.push_back({block, worker_.Post(read)});
    }
    next_slot_ = end;
  }
}

const Block* BlockReader::Next() {
  if (current_.buffer) buffers_.Give(std::move(current_.buffer));
  if (reads_.empty()) return nullptr;
  const std::shared_ptr<Job> job = std::move(reads_.front().job);
  current_ = std::move(reads_.front().block);
  reads_.pop_front();
  const std::optional<Error>& error = job->Wait();
  Request();
  if (error) throw *error;
  return &current_;
}

}  // namespace mxrec
