#pragma once

#include "engine/ssd/segment_log.h"
#include "engine/table/ddr_tier.h"
#include "engine/table/key_index.h"

namespace mxrec {

// Moves records between DDR and the log, and keeps the index in step. Not thread-safe.
class Spiller {
 public:
  // The arguments outlive it.
  Spiller(SegmentLog* log, KeyIndex* index, DdrTier* ddr)
      : log_(*log), index_(*index), ddr_(*ddr) {}

  // Turns the two limits into a number of records. Under `max_bytes` it leaves room for DDR to grow
  // as it has lately done between two calls.
  void SetLimits(size_t max_records, size_t max_bytes);
  size_t limit() const { return limit_; }

  // Spills the coldest records beyond the limit, and gives back the memory beyond it.
  void Spill();
  // Moves the live records of the log's unwritten blocks to DDR, all or none.
  void Rescue();

  int64_t spilled() const { return spilled_; }

 private:
  void Shrink();

  SegmentLog& log_;
  KeyIndex& index_;
  DdrTier& ddr_;
  size_t limit_ = 0;
  size_t kept_end_ = 0;  // No record stays at or above this number.
  size_t settled_size_ = 0;
  size_t growth_ = 0;
  int64_t spilled_ = 0;
};

}  // namespace mxrec
