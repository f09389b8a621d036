#pragma once

#include <cstdint>
#include <utility>
#include <vector>

#include "engine/base/keys.h"
#include "engine/base/pages.h"

namespace mxrec {

// Fixed-size records in host RAM, in chunks that never move. Not thread-safe, except that threads
// may use different records at once.
class DdrTier {
 public:
  // With `keep_keys` it knows each record's key and whether it is recent, at 9 bytes a record:
  // spilling needs that. Chunks are a small part of `max_bytes`, unless that is negative.
  DdrTier(size_t record_bytes, bool keep_keys, int64_t max_bytes = -1);

  size_t size() const { return size_; }
  size_t bytes() const { return bytes_; }
  size_t chunk_records() const { return size_t{1} << chunk_shift_; }
  // How many records the whole chunks that fit in `bytes` hold.
  size_t RecordsWithin(size_t bytes) const { return bytes / chunk_bytes_ << chunk_shift_; }

  // Appends `n` record numbers to `records`, the lowest chunks first. On a throw none is taken.
  void Allocate(size_t n, std::vector<uint32_t>* records);
  // Does not throw.
  void Free(uint32_t record);
  // Returns to the system the chunks that hold no record.
  void ReleaseEmptyChunks();

  std::byte* data(uint32_t record) const {
    return chunks_[record >> chunk_shift_].pages.as<std::byte>() + Offset(record) * record_bytes_;
  }

  // Says that `record` now holds `key`. Every allocated record gets this call.
  void SetKey(uint32_t record, Key key) {
    if (!keep_keys_) return;
    const Chunk& chunk = chunks_[record >> chunk_shift_];
    // A free record is as a rule just behind the clock's hand, and so has a whole turn already.
    RecentOf(chunk)[Offset(record)] = std::exchange(KeysOf(chunk)[Offset(record)], key) != kNoKey;
  }
  // With `keep_keys` only: the key of any record below `end()`, or kNoKey if it is free.
  Key key(uint32_t record) const {
    const Chunk& chunk = chunks_[record >> chunk_shift_];
    return Offset(record) < chunk.touched ? KeysOf(chunk)[Offset(record)] : kNoKey;
  }
  size_t end() const { return chunks_.size() << chunk_shift_; }
  // With `keep_keys` only: replaces `records` with up to `n` of those that have waited longest
  // since their SetKey, roughly. A record leaves DDR when it is used, so these are the coldest.
  // It is a clock, and makes one turn at most: if all are recent, the next call finds them.
  void Coldest(size_t n, std::vector<uint32_t>* records);

 private:
  static constexpr uint32_t kNone = ~uint32_t{0};

  struct Chunk {
    Pages pages;  // The records, then with `keep_keys` their keys, then whether each is recent.
    uint32_t live = 0;
    uint32_t touched = 0;        // Records from here on have never been used.
    uint32_t free_head = kNone;  // A list threaded through the free records themselves.
  };

  size_t Offset(uint32_t record) const { return record & ((uint32_t{1} << chunk_shift_) - 1); }
  Key* KeysOf(const Chunk& chunk) const {
    return reinterpret_cast<Key*>(chunk.pages.as<char>() + keys_offset_);
  }
  bool* RecentOf(const Chunk& chunk) const {
    return reinterpret_cast<bool*>(KeysOf(chunk) + chunk_records());
  }
  uint32_t AllocateOne();

  size_t record_bytes_;
  bool keep_keys_;
  int chunk_shift_ = 0;
  size_t keys_offset_;
  size_t chunk_bytes_;
  size_t hand_ = 0;
  std::vector<Chunk> chunks_;
  size_t first_with_room_ = 0;
  size_t size_ = 0;
  size_t bytes_ = 0;
};

}  // namespace mxrec
