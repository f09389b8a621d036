#include "engine/table/ledger.h"

#include <algorithm>
#include <limits>

#include "engine/base/error.h"

namespace mxrec {

void Ledger::Advance(int64_t time) {
  clock_ = std::max(clock_, time);
  if (!has_unstamped_ || time == kNoTime) return;
  index_.ForEach([&](Key key, Location number, bool) {
    if (entries_[number].stamp != kNoTime) return;
    entries_[number].stamp = clock_;
    index_.FindAndMark(&key, 1, &number);
  });
  has_unstamped_ = false;
}

Ledger::Entry& Ledger::Add(Key key) {
  if (free_head_ == kNowhere) {
    if (entries_.size() == kNowhere) {
      Fail(Code::kResourceExhausted, "A table counts at most ", kNowhere,
           " keys on one rank. Set an eviction_threshold, or add ranks.");
    }
    entries_.push_back({kNowhere, kNoTime});
    free_head_ = static_cast<Location>(entries_.size() - 1);
  }
  index_.Insert(key, free_head_);
  Entry& entry = entries_[free_head_];
  free_head_ = static_cast<Location>(entry.count);
  return entry = {0, kNoTime};
}

void Ledger::Observe(const Key* keys, const int32_t* occurrences, size_t n, int64_t weight) {
  constexpr size_t kAhead = 16;
  std::vector<Location> numbers(n);
  index_.FindAndMark(keys, n, numbers.data());
  has_unstamped_ |= clock_ == kNoTime;
  for (size_t i = 0; i < n; ++i) {
    if (i + kAhead < n && numbers[i + kAhead] != kNowhere) {
      __builtin_prefetch(&entries_[numbers[i + kAhead]]);
    }
    if (keys[i] == kNoKey) continue;
    Entry& entry = numbers[i] != kNowhere ? entries_[numbers[i]] : Add(keys[i]);
    int64_t added;
    if (__builtin_mul_overflow(weight, occurrences[i], &added) ||
        __builtin_add_overflow(entry.count, added, &entry.count)) {
      entry.count = std::numeric_limits<int64_t>::max();
    }
    entry.stamp = clock_;
  }
}

int64_t Ledger::CountOf(Key key) const {
  const Location number = index_.Find(key);
  return number != kNowhere ? entries_[number].count : 0;
}

std::vector<Key> Ledger::OlderThan(int64_t age) const {
  std::vector<Key> keys;
  index_.ForEach([&](Key key, Location number, bool) {
    const int64_t stamp = entries_[number].stamp;
    if (stamp == kNoTime || stamp > clock_) return;
    if (static_cast<uint64_t>(clock_) - static_cast<uint64_t>(stamp) >=
        static_cast<uint64_t>(age)) {
      keys.push_back(key);
    }
  });
  return keys;
}

void Ledger::Erase(Key key) {
  const Location number = index_.Find(key);
  if (number == kNowhere) return;
  index_.Erase(key);
  entries_[number].count = free_head_;
  free_head_ = number;
}

void Ledger::Put(const KeyHistory& history) {
  Location number;
  index_.FindAndMark(&history.key, 1, &number);
  (number != kNowhere ? entries_[number] : Add(history.key)) = {history.count, history.stamp};
  has_unstamped_ |= history.stamp == kNoTime;
}

void Ledger::PutIfAbsent(Key key) {
  if (index_.Find(key) == kNowhere) Put({key, 0, kNoTime});
}

void Ledger::Scan(Selection selection, const HistorySink& sink) const {
  constexpr size_t kBatch = 16384;
  std::vector<KeyHistory> batch;
  index_.ForEach([&](Key key, Location number, bool changed) {
    if (selection == Selection::kChanged && !changed) return;
    batch.push_back({key, entries_[number].count, entries_[number].stamp});
    if (batch.size() < kBatch) return;
    sink(batch.data(), batch.size());
    batch.clear();
  });
  if (!batch.empty()) sink(batch.data(), batch.size());
}

}  // namespace mxrec
