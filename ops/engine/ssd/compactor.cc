#include "engine/ssd/compactor.h"

namespace mxrec {
namespace {

// Dead records for each live one. With the copies of one segment on top, and 12 bytes of key and
// checksum to a record, the second keeps the files under twice the data.
constexpr double kStartGarbage = 0.4, kUrgentGarbage = 0.6;
constexpr size_t kToleratedBytes = size_t{16} << 10;

// What one call may go through. An urgent victim is over a third dead, so four records for each one
// added is enough to catch up.
constexpr size_t kLeastBudgetBytes = size_t{8} << 20;
constexpr size_t kBudgetPerAdded = 4;
constexpr int kMostDoublings = 12;
constexpr uint32_t kKeysAhead = 16;

}  // namespace

bool Compactor::GarbageExceeds(double share_of_live) const {
  return log_.dead() > share_of_live * log_.live() + kToleratedBytes / log_.format().bytes();
}

std::shared_ptr<Segment> Compactor::Choose() const {
  const bool for_space = GarbageExceeds(kStartGarbage);
  if (!for_space && log_.segments().size() <= log_.most_segments()) return nullptr;
  std::shared_ptr<Segment> best;
  double least_cost = 0;
  for (const auto& segment : log_.segments()) {
    if (segment->next_attempt > round_) continue;
    if (for_space ? segment->dead() <= kStartGarbage * segment->live : log_.IsOpen(*segment)) {
      continue;
    }
    const double cost = for_space ? 1.0 * segment->live / segment->appended : segment->live;
    if (!best || cost < least_cost) {
      best = segment;
      least_cost = cost;
    }
  }
  return best;
}

bool Compactor::Begin(bool may_wait) {
  const std::shared_ptr<Segment> segment = Choose();
  if (!segment) return false;
  if (log_.IsOpen(*segment)) log_.Seal();
  if (segment->written < segment->appended) {
    if (!may_wait) return false;
    log_.Collect(/*wait=*/true);
  }
  reader_.emplace(SegmentLog::Segments{segment}, &worker_, &buffers_);
  victim_ = segment;
  return true;
}

void Compactor::Move(const Block& block) {
  const RecordFormat& format = log_.format();
  const Segment& segment = *block.segment;
  block.ForEachLive([&](uint32_t slot, const char* stored) {
    if (slot + kKeysAhead < block.end) {
      index_.Prefetch(RecordFormat::KeyOf(block.stored(slot + kKeysAhead)));
    }
    const Key key = RecordFormat::KeyOf(stored);
    if (!format.IsWhole(stored) || index_.Find(key) != segment.base + slot) return;
    char* copy;
    index_.Set(key, log_.Add(&copy));
    std::memcpy(copy, stored, format.bytes());
    log_.Free(segment.base + slot);
    ++moved_;
  });
}

// Returns the bytes that it went through.
size_t Compactor::MoveNextBlock() {
  const size_t bytes = victim_->block_bytes;
  const Block* block = nullptr;
  try {
    block = reader_->Next();
  } catch (const Error&) {
    return bytes;  // Its records stay live, which End notices.
  }
  try {
    if (block != nullptr) Move(*block);
  } catch (...) {
    End();
    throw;
  }
  if (block == nullptr || victim_->live == 0) End();
  return bytes;
}

void Compactor::End() {
  if (victim_->live > 0) {
    ++errors_;
    victim_->next_attempt = round_ + (int64_t{1} << std::min(++victim_->failures, kMostDoublings));
  }
  reader_.reset();
  victim_ = nullptr;
  log_.RetireEmpty(worker_);
}

void Compactor::Advance(size_t added) {
  ++round_;
  log_.RetireEmpty(worker_);
  const size_t most = log_.most_segments();
  const size_t budget =
      std::max(kLeastBudgetBytes, kBudgetPerAdded * added * log_.format().bytes());
  for (size_t spent = 0; spent < budget; spent += MoveNextBlock()) {
    const bool urgent = GarbageExceeds(kUrgentGarbage) || log_.segments().size() > most + most / 4;
    if (!victim_ && !Begin(urgent)) return;
    if (!urgent && !reader_->ready()) return;
  }
}

}  // namespace mxrec
