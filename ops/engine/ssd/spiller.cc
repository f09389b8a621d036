#include "engine/ssd/spiller.h"

#include "engine/math/vector.h"

namespace mxrec {
namespace {

constexpr size_t kRecordsAtOnce = 4096;
constexpr size_t kRecordsAhead = 12;

}  // namespace

void Spiller::SetLimits(size_t max_records, size_t max_bytes) {
  growth_ = std::max(ddr_.size() - std::min(ddr_.size(), settled_size_), growth_ - growth_ / 16);
  const size_t affordable = ddr_.RecordsWithin(max_bytes);
  limit_ = std::min(max_records, affordable - std::min(growth_ + growth_ / 8, affordable / 2));
  kept_end_ = std::min<size_t>(affordable, RoundUp(limit_ + 2 * growth_, ddr_.chunk_records()));
}

void Spiller::Spill() {
  const RecordFormat& format = log_.format();
  std::vector<uint32_t> records;
  while (ddr_.size() > limit_) {
    log_.Expect(ddr_.size() - limit_);
    ddr_.Coldest(std::min(ddr_.size() - limit_, kRecordsAtOnce), &records);
    for (size_t i = 0; i < records.size(); ++i) {
      if (i + kRecordsAhead < records.size()) {
        index_.Prefetch(ddr_.key(records[i + kRecordsAhead]));
        PrefetchRow(ddr_.data(records[i + kRecordsAhead]), format.record_bytes());
      }
      const Key key = ddr_.key(records[i]);
      char* stored;
      index_.Set(key, log_.Add(&stored));
      format.Pack(key, ddr_.data(records[i]), stored);
      ddr_.Free(records[i]);
      ++spilled_;
    }
  }
  Shrink();
  settled_size_ = ddr_.size();
}

// Records are allocated from the lowest chunk that has room, and there is room below `kept_end_`.
void Spiller::Shrink() {
  if (ddr_.end() <= kept_end_) return;
  std::vector<uint32_t> lower;
  for (size_t record = kept_end_; record < ddr_.end(); ++record) {
    const Key key = ddr_.key(record);
    if (key == kNoKey) continue;
    lower.clear();
    ddr_.Allocate(1, &lower);
    CopyRow(ddr_.data(lower[0]), ddr_.data(record), log_.format().record_bytes());
    ddr_.SetKey(lower[0], key);
    index_.Set(key, kDdrBase + lower[0]);
    ddr_.Free(record);
  }
  ddr_.ReleaseEmptyChunks();
}

void Spiller::Rescue() {
  size_t live = 0;
  log_.ForEachUnwritten(
      [&](const Block& block) { block.ForEachLive([&](uint32_t, const char*) { ++live; }); });
  std::vector<uint32_t> records;
  ddr_.Allocate(live, &records);
  log_.ForEachUnwritten([&](const Block& block) {
    block.ForEachLive([&](uint32_t slot, const char* stored) {
      const uint32_t record = records[--live];
      const Key key = RecordFormat::KeyOf(stored);
      log_.format().Unpack(stored, ddr_.data(record));
      ddr_.SetKey(record, key);
      index_.Set(key, kDdrBase + record);
      log_.Free(block.segment->base + slot);
    });
  });
  settled_size_ = ddr_.size();
}

}  // namespace mxrec
