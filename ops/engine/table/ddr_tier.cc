#include "engine/table/ddr_tier.h"

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>

#include "engine/base/error.h"
#include "engine/table/config.h"

namespace mxrec {

DdrTier::DdrTier(size_t record_bytes, bool keep_keys, int64_t max_bytes)
    : record_bytes_(record_bytes), keep_keys_(keep_keys) {
  constexpr size_t kChunksPerLimit = 64, kLeastChunkBytes = 16 << 10;
  size_t least = 2 * kHugePageBytes;
  if (max_bytes >= 0) least = std::clamp(max_bytes / kChunksPerLimit, kLeastChunkBytes, least);
  while ((record_bytes << chunk_shift_) < least) ++chunk_shift_;
  keys_offset_ = RoundUp(record_bytes << chunk_shift_, sizeof(Key));
  const size_t bytes =
      keys_offset_ + (keep_keys ? (sizeof(Key) + sizeof(bool)) << chunk_shift_ : 0);
  chunk_bytes_ = RoundUp(bytes, sysconf(_SC_PAGESIZE));
}

uint32_t DdrTier::AllocateOne() {
  while (first_with_room_ < chunks_.size() && chunks_[first_with_room_].live == chunk_records()) {
    ++first_with_room_;
  }
  if (first_with_room_ == chunks_.size()) {
    if (end() + chunk_records() > static_cast<size_t>(kMaxRamRows)) {
      Fail(Code::kResourceExhausted, "A table's DDR tier holds at most ", kMaxRamRows,
           " rows on one rank. Add an SSD tier or more ranks.");
    }
    chunks_.emplace_back();
  }
  Chunk& chunk = chunks_[first_with_room_];
  if (chunk.pages.bytes() == 0) {
    chunk.pages = Pages(chunk_bytes_);
    // So that a small table takes only the pages that it fills.
    if (first_with_room_ == 0) madvise(chunk.pages.as<void>(), chunk_bytes_, MADV_NOHUGEPAGE);
    bytes_ += chunk_bytes_;
  }
  const auto first = static_cast<uint32_t>(first_with_room_ << chunk_shift_);
  ++chunk.live;
  ++size_;
  if (chunk.free_head == kNone) {
    if (keep_keys_) KeysOf(chunk)[chunk.touched] = kNoKey;
    return first + chunk.touched++;
  }
  const uint32_t record = chunk.free_head;
  std::memcpy(&chunk.free_head, data(record), sizeof(uint32_t));
  return record;
}

void DdrTier::Allocate(size_t n, std::vector<uint32_t>* records) {
  const size_t before = records->size();
  records->reserve(before + n);
  try {
    for (size_t i = 0; i < n; ++i) records->push_back(AllocateOne());
  } catch (...) {
    for (; records->size() > before; records->pop_back()) Free(records->back());
    throw;
  }
}

void DdrTier::Free(uint32_t record) {
  const size_t number = record >> chunk_shift_;
  Chunk& chunk = chunks_[number];
  SetKey(record, kNoKey);
  std::memcpy(data(record), &chunk.free_head, sizeof(uint32_t));
  chunk.free_head = record;
  --chunk.live;
  --size_;
  first_with_room_ = std::min(first_with_room_, number);
}

void DdrTier::ReleaseEmptyChunks() {
  for (size_t number = first_with_room_; number < chunks_.size(); ++number) {
    if (chunks_[number].live != 0) continue;
    bytes_ -= chunks_[number].pages.bytes();
    chunks_[number] = Chunk();
  }
  while (!chunks_.empty() && chunks_.back().live == 0) chunks_.pop_back();
}

void DdrTier::Coldest(size_t n, std::vector<uint32_t>* records) {
  records->clear();
  for (size_t passed = 0; passed < end() && records->size() < n;) {
    if (hand_ >= end()) hand_ = 0;
    const Chunk& chunk = chunks_[hand_ >> chunk_shift_];
    const size_t offset = Offset(hand_);
    const bool used = offset < chunk.touched;
    if (used && KeysOf(chunk)[offset] != kNoKey && !std::exchange(RecentOf(chunk)[offset], false)) {
      records->push_back(hand_);
    }
    const size_t step = used ? 1 : chunk_records() - offset;
    hand_ += step;
    passed += step;
  }
}

}  // namespace mxrec
