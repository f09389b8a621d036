#pragma once

#include <cstdint>
#include <vector>

#include "engine/base/keys.h"
#include "engine/base/pages.h"

namespace mxrec {

// Fixed-size records in host RAM, in chunks that never move. Not thread-safe, except that threads
// may use different records at once.
class DdrTier {
 public:
  // With `keep_keys` it knows each record's key, at 8 bytes a record: spilling needs that.
  DdrTier(size_t record_floats, bool keep_keys);

  size_t size() const { return size_; }
  size_t bytes() const { return bytes_; }

  // Appends `n` record numbers to `records`, the lowest chunks first. On a throw none is taken.
  void Allocate(size_t n, std::vector<uint32_t>* records);
  // Does not throw.
  void Free(uint32_t record);
  // Returns to the system the chunks that hold no record.
  void ReleaseEmptyChunks();

  float* data(uint32_t record) const {
    return chunks_[record >> chunk_shift_].pages.as<float>() + Offset(record) * record_floats_;
  }

  // Says that `record` now holds `key`. Every allocated record gets this call.
  void SetKey(uint32_t record, Key key) {
    if (keep_keys_) chunks_[record >> chunk_shift_].keys[Offset(record)] = key;
  }
  // With `keep_keys` only: the key of any record below `end()`, or kNoKey if it is free.
  Key key(uint32_t record) const {
    const Chunk& chunk = chunks_[record >> chunk_shift_];
    return chunk.keys.empty() ? kNoKey : chunk.keys[Offset(record)];
  }
  size_t end() const { return chunks_.size() << chunk_shift_; }

 private:
  static constexpr uint32_t kNone = ~uint32_t{0};

  struct Chunk {
    Pages pages;
    std::vector<Key> keys;
    uint32_t live = 0;
    uint32_t touched = 0;        // Records from here on have never been used.
    uint32_t free_head = kNone;  // A list threaded through the free records themselves.
  };

  size_t Offset(uint32_t record) const { return record & ((uint32_t{1} << chunk_shift_) - 1); }
  size_t ChunkBytes(const Chunk& chunk) const;
  uint32_t AllocateOne();

  size_t record_floats_;
  bool keep_keys_;
  int chunk_shift_ = 0;
  std::vector<Chunk> chunks_;
  size_t first_with_room_ = 0;
  size_t size_ = 0;
  size_t bytes_ = 0;
};

}  // namespace mxrec
