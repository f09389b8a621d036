#pragma once

#include <atomic>
#include <deque>

#include "engine/ssd/random_reads.h"
#include "engine/ssd/segment_log.h"
#include "engine/ssd/worker.h"

namespace mxrec {

// Reads records, some of them before they are asked for. A stored record never changes, so one
// that was read early cannot be stale: if its key has moved on, nobody asks for it.
// Not thread-safe. Every `reads` is sorted.
class ReadAheadBuffer {
 public:
  // The arguments outlive it.
  ReadAheadBuffer(FileSystem* system, const SegmentLog* log)
      : system_(*system), log_(*log), format_(log->format()) {}

  // Hints are read in order, each as soon as there is room for its records.
  void Hint(std::vector<RecordRead> reads);
  // Takes what the hints have brought, and the rest from the disk.
  void Read(std::vector<RecordRead> reads);

  int64_t hits() const { return hits_; }
  int64_t disk_reads() const { return disk_reads_; }

 private:
  struct Batch {
    std::vector<RecordRead> reads;
    std::unique_ptr<std::byte[]> records;
    std::shared_ptr<Job> job;  // Null while it waits for room.
    size_t used = 0;
    int age = 0;
  };
  struct Match {
    RecordRead read;
    const std::byte* record;
  };

  static std::vector<Match> TakeMatches(const Batch& batch, std::vector<RecordRead>* reads);
  void Start(const std::shared_ptr<Batch>& batch);
  void StartThoseThatFit();
  void DropSpent();

  FileSystem& system_;
  const SegmentLog& log_;
  RecordFormat format_;
  std::deque<std::shared_ptr<Batch>> batches_;
  int64_t hits_ = 0;
  std::atomic<int64_t> disk_reads_{0};
  Worker worker_{"mxrec-ssd-ahead"};
};

}  // namespace mxrec
