#pragma once

#include <deque>
#include <functional>

#include "engine/ssd/segment.h"
#include "engine/ssd/worker.h"
#include "engine/table/config.h"

namespace mxrec {

// A table's segments, and the blocks on their way to them. A block stays in RAM, and readable,
// until it is written. Not thread-safe.
//
// Once a write has failed, Add and Collect throw its error until TakeBackUnwritten is called. The
// next segments then go to other directories.
class SegmentLog {
 public:
  using Segments = std::vector<std::shared_ptr<Segment>>;

  // Prepares the directories. `config` outlives the log.
  explicit SegmentLog(const TableConfig& config);
  ~SegmentLog();

  const RecordFormat& format() const { return format_; }
  const Segments& segments() const { return segments_; }  // In the order of their locations.
  size_t live() const { return live_; }
  size_t dead() const { return appended_ - live_; }
  // Each segment is an open file, and all the tables of a process share its limit on those.
  size_t most_segments() const;
  uint64_t file_bytes() const;
  size_t ram_bytes() const { return bitmap_bytes_; }
  int64_t bytes_written() const { return bytes_written_; }

  // Says how many records are about to be added, so that a new segment is not too small for them.
  void Expect(size_t records) { expected_ = records; }
  // Adds a live record, which the caller writes to `*stored` at once. On a throw it is not added.
  Location Add(char** stored);
  void Free(Location location);
  Segment& SegmentOf(Location location) const;

  // The record in RAM. `slot` is not below `segment.written`.
  const char* Unwritten(const Segment& segment, uint32_t slot) const;
  void ForEachUnwritten(const std::function<void(const Block&)>& visit) const;

  bool IsOpen(const Segment& segment) const { return &segment == open_.segment.get(); }
  // Ends the segment that is being filled, short of its capacity.
  void Seal();
  // Notes the writes that have finished. With `wait`, that is all that have begun.
  void Collect(bool wait);
  // Gives up every unwritten block. `rescue` is called first, and frees their live records.
  void TakeBackUnwritten(const std::function<void()>& rescue);
  // Drops the segments that hold nothing. Their files are removed on `worker`.
  void RetireEmpty(Worker& worker);

 private:
  struct Write {
    Block block;
    std::shared_ptr<Job> job;
  };

  size_t ChooseDirectory();
  void StartBlock();
  std::shared_ptr<Segment> NewSegment();
  void Submit();
  void CollectOldest();

  const TableConfig& config_;
  FileSystem& system_;
  RecordFormat format_;
  Segments segments_;
  uint64_t serials_ = 0;
  size_t next_directory_;
  std::vector<uint64_t> avoided_until_;  // For each directory, a serial.
  size_t live_ = 0, appended_ = 0, expected_ = 0, bitmap_bytes_ = 0;
  int64_t bytes_written_ = 0;

  Block open_;  // Has no buffer between two blocks, and no segment between two segments.
  uint32_t open_limit_ = 0;
  std::deque<Write> writes_;
  BufferPool buffers_;
  Worker writer_{"mxrec-ssd-write"};
};

}  // namespace mxrec
