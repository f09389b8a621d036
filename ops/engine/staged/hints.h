#pragma once

#include <deque>
#include <functional>
#include <optional>

#include "engine/staged/batch_keys.h"
#include "engine/table/table.h"

namespace mxrec::staged {

// Says that a training step will probably want these unique keys. `counts` may be null. It goes to
// the table's HintQueues, without the table's lock; if there are none, to Table::ReadAhead.
void Hint(Table& table, const Key* keys, const int32_t* counts, size_t n);

// The batches that the input pipeline has prepared for one table, and that no step has used yet.
// Some never will be, and a parallel map may swap neighbours. Thread-safe.
class HintQueue {
 public:
  // It hears of `table` for as long as it lives. `on_hint` is brief, and comes from any thread.
  HintQueue(const Table& table, std::function<void()> on_hint);
  HintQueue(const HintQueue&) = delete;
  HintQueue& operator=(const HintQueue&) = delete;
  ~HintQueue();

  // The batch that is likely to be the next step's: the oldest that no step has passed over.
  std::optional<BatchKeys> Next();
  // Those of the next few that it has not given before. Further ones would be read from SSD too
  // early: the tier keeps only so many, and their keys may move meanwhile.
  std::vector<BatchKeys> TakeUnread();
  // A step has come with these keys.
  void Use(const BatchKeys& batch);

 private:
  friend void Hint(Table&, const Key*, const int32_t*, size_t);

  struct Entry {
    BatchKeys batch;
    int passed = 0;  // How many steps have used a later one.
    bool is_read = false;
  };

  void Add(const BatchKeys& batch);
  bool IsFull() const;

  const Table& table_;
  const std::function<void()> on_hint_;
  ForkSafeMutex mutex_;
  std::deque<Entry> entries_;
  size_t bytes_ = 0;
};

}  // namespace mxrec::staged
