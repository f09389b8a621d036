#pragma once

#include <cstdint>
#include <string>
#include <utility>
#include <vector>

namespace mxrec {

// Totals since the table was last initialized or restored. Keys are unique within a lookup group.
struct Counters {
  int64_t steps = 0;
  int64_t cache_hits = 0;
  int64_t ddr_hits = 0;
  int64_t ssd_hits = 0;
  int64_t admitted = 0;  // New keys that got a row.
  int64_t rejected = 0;  // New keys below the access threshold.
  int64_t swapped_out = 0;
  int64_t evicted = 0;
  int64_t evicted_when_full = 0;  // Those of `evicted` that left to make room.
  int64_t assigned = 0;
  int64_t removed = 0;
  int64_t skipped_updates = 0;
  int64_t planned_ahead = 0;  // Staged steps whose plan was ready when they began.
  int64_t planned_late = 0;
  int64_t peak_step_keys = 0;  // The most that one step needed cache rows for, even if it failed.
};

// Named figures, as `table.stats()` shows them.
using Stats = std::vector<std::pair<std::string, int64_t>>;

}  // namespace mxrec
