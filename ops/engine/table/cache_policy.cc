#include "engine/table/cache_policy.h"

#include <algorithm>

#include "engine/base/select.h"

namespace mxrec {

CachePolicy::CachePolicy(size_t rows, bool replaces, size_t first_rows)
    : rows_(first_rows > 0 ? first_rows : rows),
      most_rows_(rows),
      replaces_(replaces),
      keys_(replaces ? rows * sizeof(Key) : 0),
      states_(replaces ? rows * sizeof(uint16_t) : 0) {}

size_t CachePolicy::bytes() const {
  const size_t used = is_rehearsing_ ? before_.used : used_;
  return used * (has_keys_ * sizeof(Key) + replaces_ * sizeof(uint16_t)) +
         free_.capacity() * sizeof(int32_t);
}

void CachePolicy::BeginStep() {
  if (!replaces_) return;
  pinned_ = 0;
  if (epoch_++ < kMaxEpoch) return;
  for (size_t row = 0; row < used_; ++row) states()[row] &= kMaxUses;
  epoch_ = 1;
}

void CachePolicy::Touch(const int32_t* rows, size_t n) {
  if (!replaces_) return;
  if (is_rehearsing_) Note(rows, n);
  constexpr size_t kBlock = 256;
  uint16_t* const all = states();
  const unsigned now = unsigned{epoch_} << kUseBits;
  size_t pinned = 0, warmed = 0;
  for (; n > 0; rows += std::min(n, kBlock), n -= std::min(n, kBlock)) {
    uint16_t used[kBlock];
    const size_t count = Select(std::min(n, kBlock), used, [&](size_t i) {
      __builtin_prefetch(all + std::max(rows[i], 0));
      return rows[i] >= 0;
    });
    for (size_t i = 0; i < count; ++i) {
      uint16_t& state = all[rows[used[i]]];
      const unsigned uses = state & kMaxUses;
      if (state - uses == now) continue;
      ++pinned;
      warmed += uses == 0;
      state = static_cast<uint16_t>(now | (uses + (uses < kMaxUses)));
    }
  }
  pinned_ += pinned;
  warm_ += warmed;
}

void CachePolicy::Take(size_t n, int32_t* rows) {
  size_t taken = 0;
  if (is_rehearsing_) before_.freed.assign(free_.end() - std::min(n, free_.size()), free_.end());
  for (; taken < n && !free_.empty(); free_.pop_back()) rows[taken++] = free_.back();
  while (taken < n && used_ < rows_) rows[taken++] = static_cast<int32_t>(used_++);
  if (!replaces_) return;
  if (is_rehearsing_) Note(rows, taken);
  for (size_t i = 0; i < taken; ++i) states()[rows[i]] = epoch_ << kUseBits;
  TakeVictims(n - taken, rows + taken);
  pinned_ += n;
}

void CachePolicy::TakeVictims(size_t n, int32_t* rows) {
  uint16_t* const all = states();
  const unsigned now = unsigned{epoch_} << kUseBits;
  const size_t most_warm = rows_ - std::min(rows_, std::max(rows_ / 4, 2 * n));
  size_t hand = hand_, warm = warm_;
  const bool notes = is_rehearsing_;
  // A run of rows at a time, with no branch on a row's state, which cannot be predicted. Whether it
  // cools is decided for the whole run, and it is too short to give more victims than are wanted.
  constexpr size_t kRun = 256;
  for (size_t taken = 0, passed = 0; taken < n;) {
    const size_t run = std::min({kRun, n - taken, rows_ - hand});
    uint16_t* const of_run = all + hand;
    for (size_t i = 0; notes && i < run; ++i) before_.states.emplace_back(hand + i, of_run[i]);
    const size_t count = Select(run, rows + taken, [&](size_t i) -> bool {
      return ((of_run[i] & kMaxUses) == 0) & (of_run[i] != now);
    });
    // After a whole turn, the cold rows that are left are all pinned.
    const size_t cooling = warm > most_warm || passed >= rows_ ? run : 0;
    for (size_t i = 0; i < cooling; ++i) {
      const unsigned state = of_run[i], uses = state & kMaxUses;
      const bool cools = (state - uses != now) & (uses != 0);
      of_run[i] = static_cast<uint16_t>(state - cools);
      warm -= cools & (uses == 1);
    }
    for (size_t i = 0; i < count; ++i, ++taken)
      all[rows[taken] += static_cast<int32_t>(hand)] = now;
    passed += run;
    hand = hand + run == rows_ ? 0 : hand + run;
  }
  hand_ = hand;
  warm_ = warm;
}

void CachePolicy::GiveBack(int32_t row) {
  if (occupant(row) == kNoKey) return Free(row);
  states()[row] = 0;
  --pinned_;
}

void CachePolicy::Free(int32_t row) {
  free_.push_back(row);
  Assign(row, kNoKey);
  if (!replaces_) return;
  uint16_t& state = states()[row];
  pinned_ -= state >> kUseBits == epoch_;
  warm_ -= (state & kMaxUses) != 0;
  state = 0;
}

bool CachePolicy::KeepKeys() {
  if (has_keys_) return false;
  keys_ = Pages(most_rows_ * sizeof(Key));
  return has_keys_ = true;
}

void CachePolicy::BeginRehearsal() {
  // BeginStep could not be undone if the epochs started again there.
  if (epoch_ == kMaxEpoch) {
    for (size_t row = 0; row < used_; ++row) {
      uint16_t& state = states()[row];
      state = (state & kMaxUses) | (state >> kUseBits == epoch_) << kUseBits;
    }
    epoch_ = 1;
  }
  before_.states.clear();
  before_ = {size(), used_, pinned_, warm_, hand_, epoch_, {}, std::move(before_.states)};
  is_rehearsing_ = true;
}

void CachePolicy::Note(const int32_t* rows, size_t n) {
  for (size_t i = 0; i < n; ++i) {
    if (rows[i] >= 0) before_.states.emplace_back(rows[i], states()[rows[i]]);
  }
}

void CachePolicy::EndRehearsal(bool keep) {
  if (!std::exchange(is_rehearsing_, false) || keep) return;
  for (auto change = before_.states.rbegin(); change != before_.states.rend(); ++change) {
    states()[change->first] = change->second;
  }
  free_.insert(free_.end(), before_.freed.begin(), before_.freed.end());
  used_ = before_.used;
  pinned_ = before_.pinned;
  warm_ = before_.warm;
  hand_ = before_.hand;
  epoch_ = before_.epoch;
}

}  // namespace mxrec
