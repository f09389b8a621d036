#pragma once

#include <deque>

#include "engine/ssd/segment.h"
#include "engine/ssd/worker.h"

namespace mxrec {

// Reads the written blocks of some segments in order, a few ahead of the caller. It skips those
// with no live record. Not thread-safe.
class BlockReader {
 public:
  // `worker` and `buffers` outlive the reader.
  BlockReader(std::vector<std::shared_ptr<Segment>> segments, Worker* worker, BufferPool* buffers);
  BlockReader(const BlockReader&) = delete;
  ~BlockReader();

  // Whether Next would return without waiting.
  bool ready() const { return reads_.empty() || reads_.front().job->done(); }
  // The next block, valid until the next call, or null after the last. If it cannot be read this
  // throws, and the next call goes on with the block after it.
  const Block* Next();

 private:
  struct Read {
    Block block;
    std::shared_ptr<Job> job;
  };

  void Request();

  std::vector<std::shared_ptr<Segment>> segments_;
  Worker& worker_;
  BufferPool& buffers_;
  size_t next_segment_ = 0;
  uint32_t next_slot_ = 0;
  std::deque<Read> reads_;
  Block current_;
};

}  // namespace mxrec
