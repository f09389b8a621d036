#pragma once

#include <algorithm>
#include <cstdint>
#include <deque>
#include <vector>

#include "engine/table/key_index.h"
#include "engine/table/rows.h"

namespace mxrec {

// Counts and time stamps for admission and eviction. They stay in RAM whichever tier holds the
// row, so no swap can lose them. Not thread-safe.
class Ledger {
 public:
  size_t size() const { return index_.size(); }
  size_t bytes() const { return index_.bytes() + entries_.size() * sizeof(Entry); }
  int64_t clock() const { return clock_; }

  // Moves the clock forward, never back. Keys with no stamp take the clock, unless `time` is
  // kNoTime.
  void Advance(int64_t time);
  // Moves the clock forward, and stamps nothing.
  void RestoreClock(int64_t time) { clock_ = std::max(clock_, time); }
  // Adds `weight * occurrences[i]` to each key's count, and stamps it with the clock.
  // The keys are distinct. kNoKey is skipped.
  void Observe(const Key* keys, const int32_t* occurrences, size_t n, int64_t weight);
  int64_t CountOf(Key key) const;

  // The keys with `clock - stamp >= age`.
  std::vector<Key> OlderThan(int64_t age) const;
  void Erase(Key key);  // An unknown key is ignored.

  // Put replaces a key's entry. PutIfAbsent adds one with no count or stamp.
  void Put(const KeyHistory& history);
  void PutIfAbsent(Key key);
  void Scan(Selection selection, const HistorySink& sink) const;
  void ClearMarks() { index_.ClearMarks(); }

 private:
  struct Entry {
    int64_t count;  // In a free entry, the number of the next free one.
    int64_t stamp;
  };

  Entry& Add(Key key);

  KeyIndex index_;
  std::deque<Entry> entries_;
  Location free_head_ = kNowhere;
  int64_t clock_ = kNoTime;
  bool has_unstamped_ = false;
};

}  // namespace mxrec
