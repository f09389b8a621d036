#pragma once

#include <atomic>
#include <map>
#include <memory>
#include <mutex>
#include <typeindex>

#include "engine/base/fork.h"
#include "engine/math/optimizers.h"
#include "engine/table/row_store.h"
#include "engine/table/row_sums.h"
#include "engine/table/step_tracker.h"

namespace mxrec {

// One table in one session. Any thread may call any method; calls take turns.
//
// A step is the calls that share a StepId. Its rows stay pinned until another step begins, and from
// then on its updates are refused. Until Reset or Replace, every use is an error.
class Table {
 public:
  explicit Table(TableOptions options);

  const TableOptions& options() const { return options_; }

  // Empties the table.
  void Reset();
  // How many times it was emptied or restored.
  int64_t replacements() const { return replacements_; }

  // Counts and stamps a step's unique keys, ahead of Fetch.
  void Observe(StepId step, const Key* keys, const int32_t* occurrences, size_t n, int64_t time);

  // Brings the unique `keys` into the cache and copies their rows to `values` [n, dim].
  // A key with no row gives zeros and `found` false. `update_rows` is where each key's gradient
  // goes: its cache row, or kNoRow for such a key and for a padding key.
  void Fetch(StepId step, Planes planes, const Key* keys, size_t n, float* values,
             int32_t* update_rows, bool* found);

  // Applies `gradients` [n, dim] to distinct cache rows. `planes` is the variable, then the rule's
  // own slots.
  void Update(StepId step, const UpdateRule& rule, const std::vector<float*>& planes,
              const int32_t* rows, const float* gradients, size_t n);

  // Gradient accumulation. Adds `gradients` [n, dim] to the sums kept for these rows, which then
  // stay pinned through later steps. This is micro-batch `place` of `batches`. The last returns the
  // sums.
  RowSums Accumulate(StepId step, const int32_t* rows, const float* gradients, size_t n,
                     int64_t place, int64_t batches);

  // For an update made outside the engine: no other step can begin while the result lives.
  std::shared_ptr<void> LeaseRows(StepId step);

  // See Rows::Read. Keys may repeat.
  void Read(const Key* keys, size_t n, float* values, bool* found);

  // A hint. Does nothing in a table with no SSD tier.
  void ReadAhead(const Key* keys, size_t n);

  // See RowStore::Evict. Ends the current step. While gradients accumulate it returns 0, and the
  // keys leave after their update.
  size_t Evict();
  void SetAccessThreshold(int64_t threshold);
  // From now on this table and `leader` have one count for each key, through resets and restores.
  void CountWith(Table& leader);
  Stats stats();

  // The table's lock, and what it guards, for work that takes several calls: checkpoints, and swaps
  // on an accelerator. Calling the Table's own methods meanwhile deadlocks.
  class Locked {
   public:
    explicit Locked(Table& table) : table_(table), lock_(table.mutex_) {}

    bool initialized() const { return table_.rows_ != nullptr; }
    Rows& rows();
    // Null if the contents are read-only.
    RowStore* store_if_writable() { return table_.store_; }
    RowStore& store();
    StepTracker& steps() { return table_.steps_; }

    // Joins `step`, or begins it. `keys` are those that it is about to plan.
    RowStore& EnterStep(StepId step, const Key* keys, size_t n);
    // Throws unless `step` may still write to its rows.
    void BeforeUpdate(StepId step);
    // Turns the rows of padding keys into kNoRow.
    void MaskPadding(const Key* keys, size_t n, int32_t* rows) const;

    // The contents are now in a checkpoint: the next increment starts from here.
    void MarkSaved();
    // Puts new contents in place of the old, and ends the current step. Anything but a RowStore
    // makes the table read-only.
    void Replace(std::unique_ptr<Rows> rows);

    // State that another part of the engine keeps with these contents, one of each type. It is made
    // on first use, and dropped by Reset and Replace.
    template <typename State>
    State& attached() {
      std::shared_ptr<void>& state = table_.attached_[typeid(State)];
      if (!state) state = std::make_shared<State>();
      return *static_cast<State*>(state.get());
    }

   private:
    Table& table_;
    std::lock_guard<ForkSafeMutex> lock_;
  };

 private:
  const TableOptions options_;
  ForkSafeMutex mutex_;
  std::unique_ptr<Rows> rows_;
  RowStore* store_ = nullptr;  // `rows_`, if it can be written.
  std::atomic<int64_t> replacements_{0};
  StepTracker steps_;
  std::vector<Key> pinned_keys_;  // Kept only if saves are incremental.
  bool saved_while_pinned_ = false;
  RowSums accumulated_;
  const std::shared_ptr<SharedCounts> led_counts_ = std::make_shared<SharedCounts>();
  std::shared_ptr<SharedCounts> shared_counts_;
  std::map<std::type_index, std::shared_ptr<void>> attached_;
};

}  // namespace mxrec
