#pragma once

#include <algorithm>
#include <memory>
#include <vector>

#include "engine/base/file.h"
#include "engine/base/pages.h"
#include "engine/ssd/format.h"
#include "engine/table/location.h"

namespace mxrec {

// One append-only file, and which of its records are live. A record's slot is its number in the
// file, and its location is `base + slot`. Only `file` is ever given to another thread.
struct Segment {
  std::shared_ptr<File> file;
  uint64_t serial = 0;  // Never used again, as locations are.
  size_t directory = 0;
  Location base = 0;
  uint32_t capacity = 0;
  uint32_t record_bytes = 0;
  uint32_t block_bytes = 0;
  uint32_t block_records = 0;

  uint32_t appended = 0;
  uint32_t written = 0;  // Slots from here on are still in RAM.
  uint32_t live = 0;
  std::vector<uint64_t> live_bits;

  // Compaction leaves a segment that it has failed on alone for a while.
  int failures = 0;
  int64_t next_attempt = 0;

  bool IsLive(uint32_t slot) const { return (live_bits[slot / 64] >> slot % 64 & 1) != 0; }
  uint32_t dead() const { return appended - live; }

  size_t OffsetInBlock(uint32_t slot) const {
    return sizeof(BlockHeader) + size_t{slot % block_records} * record_bytes;
  }
  uint64_t BlockOffset(uint32_t slot) const { return uint64_t{slot / block_records} * block_bytes; }
  uint64_t Offset(uint32_t slot) const { return BlockOffset(slot) + OffsetInBlock(slot); }
  // The length of a file that holds the first `slots` records.
  uint64_t BytesFor(uint32_t slots) const {
    return slots == 0 ? 0 : RoundUp(Offset(slots - 1) + record_bytes, kDirectAlignment);
  }
};

// Consecutive records of one segment, in RAM as they are in the file.
struct Block {
  std::shared_ptr<Segment> segment;
  uint32_t first = 0;
  uint32_t end = 0;
  std::shared_ptr<Pages> buffer;

  char* stored(uint32_t slot) const {
    return buffer->as<char>() + sizeof(BlockHeader) + size_t{slot - first} * segment->record_bytes;
  }
  uint64_t offset() const { return segment->BlockOffset(first); }
  size_t bytes() const { return segment->BytesFor(end) - offset(); }

  // Calls `visit(slot, stored record)` for each live record.
  template <typename Visit>
  void ForEachLive(Visit visit) const {
    for (uint32_t slot = first; slot < end; ++slot) {
      if (segment->IsLive(slot)) visit(slot, static_cast<const char*>(stored(slot)));
    }
  }
};

// Keeps a few blocks' buffers for reuse, as fresh pages cost more than the copy into them.
class BufferPool {
 public:
  std::shared_ptr<Pages> Take(size_t bytes) {
    while (!spare_.empty()) {
      std::shared_ptr<Pages> buffer = std::move(spare_.back());
      spare_.pop_back();
      if (buffer->bytes() >= bytes) return buffer;
    }
    size_t rounded = kDirectAlignment;
    while (rounded < bytes) rounded *= 2;
    return std::make_shared<Pages>(rounded);
  }
  // No job uses `buffer` any more.
  void Give(std::shared_ptr<Pages> buffer) { spare_.push_back(std::move(buffer)); }

 private:
  std::vector<std::shared_ptr<Pages>> spare_;
};

}  // namespace mxrec
