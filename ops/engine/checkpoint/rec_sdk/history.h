#pragma once

#include "engine/checkpoint/rec_sdk/files.h"
#include "engine/table/rows.h"

namespace mxrec::checkpoint::rec_sdk {

// One rank's counts and stamps.
struct HistoryPart {
  std::string path;
  uint64_t offset = 0;  // Of its first entry.
  uint64_t count = 0;
  int64_t clock = 0;  // 0 if it saw no timestamp.
};

struct Thresholds {
  int32_t access;
  int32_t eviction;
  int32_t is_counting;
};

// Each rank's, from a table's folder. None if it had no admission.
std::vector<Thresholds> ReadThresholds(const std::string& folder);

// Finds where each rank's history starts. A merged file does not say, and is read through for that.
std::vector<HistoryPart> FindHistory(const std::string& folder);

// Entries `first` to `first + n` of `part`, checked.
void ReadHistory(const HistoryPart& part, uint64_t first, size_t n, KeyHistory* entries);

}  // namespace mxrec::checkpoint::rec_sdk
