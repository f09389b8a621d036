#include "engine/table/key_stats.h"

#include <algorithm>
#include <limits>

#include "engine/base/error.h"

namespace mxrec {
namespace {

int64_t Counted(int64_t count, int32_t occurrences, int64_t weight) {
  int64_t added;
  const bool overflows = __builtin_mul_overflow(weight, occurrences, &added) ||
                         __builtin_add_overflow(count, added, &count);
  return overflows ? std::numeric_limits<int64_t>::max() : count;
}

}  // namespace

KeyStats::~KeyStats() {
  if (!shared_) return;
  const auto lock = Lock();
  std::vector<KeyStats*>& members = shared_->members;
  members.erase(std::find(members.begin(), members.end(), this));
}

std::unique_lock<ForkSafeMutex> KeyStats::Lock() const {
  return shared_ ? std::unique_lock(shared_->mutex) : std::unique_lock<ForkSafeMutex>();
}

void KeyStats::Join(std::shared_ptr<SharedCounts> shared) {
  if (shared_) return;
  std::lock_guard lock(shared->mutex);
  shared->members.push_back(this);
  shared_ = std::move(shared);
}

int64_t KeyStats::SharedCount(Key key) const {
  int64_t count = 0;
  for (const KeyStats* member : shared_->members) {
    const Location number = member->index_.Find(key);
    if (number != kNowhere) count = std::max(count, member->entries_[number].count);
  }
  return count;
}

void KeyStats::Share(Key key, int64_t count) {
  for (KeyStats* member : shared_->members) {
    Location number;
    member->index_.FindAndSetDirty(&key, 1, &number);
    if (number != kNowhere) member->entries_[number].count = count;
  }
}

void KeyStats::Advance(int64_t time) {
  const bool restarted = clock_.Advance(time) == Clock::Move::kRestarted;
  if (!restarted && (!has_unstamped_ || time == kNoTime)) return;
  const auto lock = Lock();
  const int64_t now = clock_.now();
  index_.ForEach([&](Key key, Location number, bool) {
    const int64_t stamp = entries_[number].stamp;
    const bool is_void = restarted && (stamp > now || IsImplausible(stamp, now));
    if (stamp != kNoTime && !is_void) return;
    entries_[number].stamp = now;
    index_.FindAndSetDirty(&key, 1, &number);
  });
  has_unstamped_ = false;
}

KeyStats::Entry& KeyStats::Add(Key key) {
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

void KeyStats::Observe(const Key* keys, const int32_t* occurrences, size_t n, int64_t weight) {
  constexpr size_t kAhead = 16;
  const auto lock = Lock();
  const int64_t now = clock_.now();
  std::vector<Location> numbers(n);
  index_.FindAndSetDirty(keys, n, numbers.data());
  has_unstamped_ |= now == kNoTime;
  for (size_t i = 0; i < n; ++i) {
    if (i + kAhead < n && numbers[i + kAhead] != kNowhere) {
      __builtin_prefetch(&entries_[numbers[i + kAhead]]);
    }
    if (keys[i] == kNoKey) continue;
    Entry& entry = numbers[i] != kNowhere ? entries_[numbers[i]] : Add(keys[i]);
    if (shared_) entry.count = SharedCount(keys[i]);
    entry.count = Counted(entry.count, occurrences[i], weight);
    entry.stamp = now;
    if (shared_) Share(keys[i], entry.count);
  }
}

int64_t KeyStats::CountOf(Key key) const {
  const auto lock = Lock();
  const Location number = index_.Find(key);
  return number != kNowhere ? entries_[number].count : 0;
}

int64_t KeyStats::CountAfter(Key key, int32_t occurrences, int64_t weight) const {
  if (!shared_) return Counted(CountOf(key), occurrences, weight);
  const auto lock = Lock();
  return Counted(SharedCount(key), occurrences, weight);
}

void KeyStats::SetCount(Key key, int64_t count) {
  const auto lock = Lock();
  entries_[index_.Find(key)].count = count;
}

std::vector<Key> KeyStats::OlderThan(int64_t age) const {
  std::vector<Key> keys;
  if (clock_.is_in_doubt()) return keys;
  const auto lock = Lock();
  const int64_t now = clock_.now();
  index_.ForEach([&](Key key, Location number, bool) {
    const int64_t stamp = entries_[number].stamp;
    if (stamp == kNoTime || stamp > now) return;
    if (static_cast<uint64_t>(now) - static_cast<uint64_t>(stamp) >= static_cast<uint64_t>(age)) {
      keys.push_back(key);
    }
  });
  return keys;
}

void KeyStats::Erase(Key key) {
  const auto lock = Lock();
  const Location number = index_.Find(key);
  if (number == kNowhere) return;
  index_.Erase(key);
  entries_[number].count = free_head_;
  free_head_ = number;
}

void KeyStats::Put(const KeyHistory& history) {
  const auto lock = Lock();
  Location number;
  index_.FindAndSetDirty(&history.key, 1, &number);
  (number != kNowhere ? entries_[number] : Add(history.key)) = {history.count, history.stamp};
  has_unstamped_ |= history.stamp == kNoTime;
}

void KeyStats::PutIfAbsent(Key key) {
  if (index_.Find(key) == kNowhere) Put({key, 0, kNoTime});
}

void KeyStats::Scan(Selection selection, const HistorySink& sink) const {
  constexpr size_t kBatch = 16384;
  const auto lock = Lock();
  std::vector<KeyHistory> batch;
  index_.ForEach([&](Key key, Location number, bool is_dirty) {
    if (selection == Selection::kChanged && !is_dirty) return;
    batch.push_back({key, entries_[number].count, entries_[number].stamp});
    if (batch.size() < kBatch) return;
    sink(batch.data(), batch.size());
    batch.clear();
  });
  if (!batch.empty()) sink(batch.data(), batch.size());
}

void KeyStats::ClearDirtyBits() {
  const auto lock = Lock();
  index_.ClearDirtyBits();
}

}  // namespace mxrec
