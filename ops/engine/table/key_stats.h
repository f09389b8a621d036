#pragma once

#include <cstdint>
#include <deque>
#include <memory>
#include <mutex>
#include <vector>

#include "engine/base/fork.h"
#include "engine/table/clock.h"
#include "engine/table/config.h"
#include "engine/table/key_index.h"
#include "engine/table/rows.h"

namespace mxrec {

class KeyStats;

// The KeyStats of tables that count together. All that know a key have one count for it.
struct SharedCounts {
  ForkSafeMutex mutex;  // Taken last, and for any use of their entries.
  std::vector<KeyStats*> members;
};

// Counts and time stamps for admission and eviction. They stay in RAM whichever tier holds the
// row, so no swap can lose them. One thread at a time may call it.
class KeyStats {
 public:
  explicit KeyStats(const TableConfig& config) : clock_(config.name, config.eviction_threshold) {}
  KeyStats(const KeyStats&) = delete;
  KeyStats& operator=(const KeyStats&) = delete;
  ~KeyStats();

  size_t size() const { return index_.size(); }
  size_t bytes() const { return index_.bytes() + entries_.size() * sizeof(Entry); }
  Clock& clock() { return clock_; }

  // From now on it counts together with these. It can join only once.
  void Join(std::shared_ptr<SharedCounts> shared);
  bool is_shared() const { return shared_ != nullptr; }

  // Advances the clock. Keys with no stamp take it, unless `time` is kNoTime. So do those whose
  // stamps a restart of the clock has made meaningless.
  void Advance(int64_t time);
  // Adds `weight * occurrences[i]` to each key's count, and stamps it with the clock.
  // The keys are distinct. kNoKey is skipped.
  void Observe(const Key* keys, const int32_t* occurrences, size_t n, int64_t weight);
  int64_t CountOf(Key key) const;
  // What Observe would make it.
  int64_t CountAfter(Key key, int32_t occurrences, int64_t weight) const;
  void SetCount(Key key, int64_t count);  // The key is known.

  // The keys with `clock - stamp >= age`. There are none while the clock is in doubt.
  std::vector<Key> OlderThan(int64_t age) const;
  void Erase(Key key);  // An unknown key is ignored.

  // Put replaces a key's entry. PutIfAbsent adds one with no count or stamp.
  void Put(const KeyHistory& history);
  void PutIfAbsent(Key key);
  void Scan(Selection selection, const HistorySink& sink) const;
  void ClearDirtyBits();

 private:
  struct Entry {
    int64_t count;  // In a free entry, the number of the next free one.
    int64_t stamp;
  };

  std::unique_lock<ForkSafeMutex> Lock() const;
  Entry& Add(Key key);
  int64_t SharedCount(Key key) const;
  void Share(Key key, int64_t count);

  KeyIndex index_;
  std::deque<Entry> entries_;
  Location free_head_ = kNowhere;
  Clock clock_;
  bool has_unstamped_ = false;
  std::shared_ptr<SharedCounts> shared_;
};

}  // namespace mxrec
