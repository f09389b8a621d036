#pragma once

#include <optional>

#include "engine/ssd/block_reader.h"
#include "engine/ssd/segment_log.h"
#include "engine/table/key_index.h"

namespace mxrec {

// Empties the segment with the most garbage, by adding its live records to the log again. The
// reads and writes run in the background; Advance only copies blocks that have arrived, and points
// the index at the copies. Not thread-safe.
class Compactor {
 public:
  // The arguments outlive it.
  Compactor(SegmentLog* log, KeyIndex* index, Worker* worker, BufferPool* buffers)
      : log_(*log), index_(*index), worker_(*worker), buffers_(*buffers) {}

  // Does a bounded piece of work. `added` is how many records the log has just taken in: if garbage
  // is outrunning compaction, this waits for the disk in proportion. It throws only what the log
  // throws. A record that cannot be read stays where it is.
  void Advance(size_t added);

  int64_t moved() const { return moved_; }
  int64_t errors() const { return errors_; }

 private:
  bool GarbageExceeds(double share_of_live) const;
  std::shared_ptr<Segment> Choose() const;
  bool Begin(bool may_wait);
  size_t MoveNextBlock();
  void Move(const Block& block);
  void End();

  SegmentLog& log_;
  KeyIndex& index_;
  Worker& worker_;
  BufferPool& buffers_;
  std::shared_ptr<Segment> victim_;
  std::optional<BlockReader> reader_;
  int64_t round_ = 0, moved_ = 0, errors_ = 0;
};

}  // namespace mxrec
