#pragma once

#include <vector>

#include "engine/ssd/format.h"

namespace mxrec {

struct RecordRead {
  uint64_t serial;  // The segment's. With `offset` it names bytes that never change.
  uint64_t offset;
  const File* file;
  Key key;
  std::byte* record;  // Where it goes.

  bool operator<(const RecordRead& other) const {
    return serial != other.serial ? serial < other.serial : offset < other.offset;
  }
};

enum class ReadMethod { kAioIfPresent, kThreads };

// Reads and checks the records, with many reads in flight. `reads` is sorted, and neighbours share
// a read. Returns how many reads that took. On a throw, none is still running. Thread-safe.
size_t ReadRecords(FileSystem& system, const RecordFormat& format,
                   const std::vector<RecordRead>& reads,
                   ReadMethod method = ReadMethod::kAioIfPresent);

}  // namespace mxrec
