#include "engine/table/ddr_tier.h"

#include <algorithm>
#include <cstring>

#include "engine/base/error.h"
#include "engine/table/options.h"

namespace mxrec {

DdrTier::DdrTier(size_t record_floats, bool keep_keys)
    : record_floats_(record_floats), keep_keys_(keep_keys) {
  while ((record_floats * sizeof(float) << chunk_shift_) < 2 * kHugePageBytes) ++chunk_shift_;
}

size_t DdrTier::ChunkBytes(const Chunk& chunk) const {
  return chunk.pages.bytes() + chunk.keys.size() * sizeof(Key);
}

uint32_t DdrTier::AllocateOne() {
  const uint32_t chunk_records = uint32_t{1} << chunk_shift_;
  while (first_with_room_ < chunks_.size() && chunks_[first_with_room_].live == chunk_records) {
    ++first_with_room_;
  }
  if (first_with_room_ == chunks_.size()) {
    if (end() + chunk_records > static_cast<size_t>(kMaxRamRows)) {
      Fail(Code::kResourceExhausted, "A table's DDR tier holds at most ", kMaxRamRows,
           " rows on one rank. Add an SSD tier or more ranks.");
    }
    chunks_.emplace_back();
  }
  Chunk& chunk = chunks_[first_with_room_];
  if (chunk.pages.bytes() == 0) {
    Pages pages(chunk_records * record_floats_ * sizeof(float));
    if (keep_keys_) chunk.keys.assign(chunk_records, kNoKey);
    chunk.pages = std::move(pages);
    bytes_ += ChunkBytes(chunk);
  }
  const auto first = static_cast<uint32_t>(first_with_room_ << chunk_shift_);
  ++chunk.live;
  ++size_;
  if (chunk.free_head == kNone) return first + chunk.touched++;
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
    bytes_ -= ChunkBytes(chunks_[number]);
    chunks_[number] = Chunk();
  }
}

}  // namespace mxrec
