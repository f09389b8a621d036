#pragma once

#include <atomic>
#include <deque>

#include "engine/ssd/random_reads.h"
#include "engine/ssd/worker.h"

namespace mxrec {

// Reads records, some of them before they are asked for. A stored record never changes, so one
// that was read early cannot be stale: if its key has moved on, nobody asks for it.
// Not thread-safe. Every `reads` is sorted.
class ReadAheadBuffer {
 public:
  ReadAheadBuffer(FileSystem* system, RecordFormat format) : system_(*system), format_(format) {}

  // Starts on as many of `reads` as there is room for. `files` keeps their files open meanwhile.
  void Hint(std::vector<RecordRead> reads, std::vector<std::shared_ptr<File>> files);
  // Takes what the hints have brought, and the rest from the disk.
  void Read(std::vector<RecordRead> reads);

  int64_t hits() const { return hits_; }
  int64_t disk_reads() const { return disk_reads_; }

 private:
  struct Batch {
    std::vector<RecordRead> reads;
    std::unique_ptr<float[]> records;
    std::shared_ptr<Job> job;
    size_t used = 0;
    int age = 0;
  };
  struct Match {
    RecordRead read;
    const float* record;
  };

  static std::vector<Match> TakeMatches(const Batch& batch, std::vector<RecordRead>* reads);
  void DropSpent();

  FileSystem& system_;
  RecordFormat format_;
  std::deque<std::shared_ptr<Batch>> batches_;
  size_t records_ = 0;
  int64_t hits_ = 0;
  std::atomic<int64_t> disk_reads_{0};
  Worker worker_{"mxrec-ssd-ahead"};
};

}  // namespace mxrec
