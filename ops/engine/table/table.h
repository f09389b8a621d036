#pragma once

#include <atomic>
#include <list>
#include <memory>
#include <mutex>
#include <shared_mutex>

#include "engine/base/fork.h"
#include "engine/math/optimizers.h"
#include "engine/table/batch.h"

namespace mxrec {

namespace checkpoint {
struct Lineage;
}
class FetchedRows;
struct DeviceState;
struct KeyedState;
struct MirrorState;

// What the layers above keep with a table's contents. Each is null until its layer makes it, and
// again after a Reset or a Replace.
struct LayerStates {
  std::shared_ptr<checkpoint::Lineage> lineage;
  std::shared_ptr<DeviceState> device;
  std::shared_ptr<MirrorState> mirror;
  std::shared_ptr<KeyedState> keyed;
};

template <typename State, typename... Arguments>
State& MadeIfNull(std::shared_ptr<State>& state, const Arguments&... arguments) {
  if (!state) state = std::make_shared<State>(arguments...);
  return *state;
}

// What the holder of a table's lock may do.
enum class Access {
  kAny,
  // It moves no record, changes none that is outside the cache, pins nothing, and adds, drops and
  // counts no key. So a plan that was made ahead can stand.
  kKeepsRows,
};

// A reset or a restore shares this, and takes it before its table's lock. Whoever holds it alone
// can check which contents a table has, and then use them.
std::shared_mutex& ReplacementGate();

// One rank's contents of one table. Any thread may call any method; each holds the table's lock.
// The caller owns every array. Until Reset or Replace, every use is an error.
//
// A batch begins with the first Observe or Fetch that has its id. Its rows stay pinned until the
// next batch begins, which releases them. From then on its calls are refused.
class Table {
 public:
  explicit Table(TableConfig config);

  // That of its contents. Only the slots can change, and each result lives as long as the table.
  const TableConfig& config() const { return *current_; }
  // Its config with these slots, for a RowStore that is to replace its contents.
  const TableConfig& ConfigWith(const std::vector<Slot>& slots);

  // Empties the table.
  void Reset();
  // How many times it was emptied or restored.
  int64_t replacements() const { return replacements_; }

  // Counts and stamps a batch's unique keys, ahead of Fetch.
  void Observe(BatchId batch, const Key* keys, const int32_t* occurrences, size_t n, int64_t time);

  // Brings the unique `keys` into the cache and copies their rows to `values` [n, dim].
  // A key with no row gives zeros and `found` false. `update_rows` is where each key's gradient
  // goes: its cache row, or kNoRow for such a key and for a padding key.
  void Fetch(BatchId batch, CacheBuffers buffers, const Key* keys, size_t n, float* values,
             int32_t* update_rows, bool* found);

  // The same with no copy. The result gives what `values` would have, whatever happens later.
  std::shared_ptr<FetchedRows> FetchInPlace(BatchId batch, CacheBuffers buffers, const Key* keys,
                                            size_t n, int32_t* update_rows, bool* found);

  // Applies `gradients` [n, dim] to distinct cache rows. `fields` are the cache's buffers for the
  // weights, and then for the optimizer's own slots.
  void Update(BatchId batch, const OptimizerSpec& optimizer, const std::vector<std::byte*>& fields,
              const int32_t* rows, const float* gradients, size_t n);

  // The same with a segment of gradients for each row. It cannot skip what is not finite.
  void Update(BatchId batch, const OptimizerSpec& optimizer, const std::vector<std::byte*>& fields,
              const int32_t* rows, const Segments& gradients);

  // Gradient accumulation. Adds `gradients` [n, dim] to the sums kept for these rows, which then
  // stay pinned through later batches. This is micro-batch `index` of `batches`. The last returns
  // the sums.
  RowSums Accumulate(BatchId batch, const int32_t* rows, const float* gradients, size_t n,
                     int64_t index, int64_t batches);

  // For an update made outside the engine: no other batch can begin while the result lives.
  std::shared_ptr<void> LeaseRows(BatchId batch);

  // See Rows::Read. Keys may repeat.
  void Read(const Key* keys, size_t n, float* values, bool* found);

  // A hint. Does nothing in a table with no SSD tier.
  void ReadAhead(const Key* keys, size_t n);

  // See RowStore::Evict. Ends the current batch. While gradients accumulate it returns 0, and the
  // keys leave after their update.
  size_t Evict();
  void SetAccessThreshold(int64_t threshold);
  // From now on this table and `leader` have one count for each key, through resets and restores.
  void CountWith(Table& leader);
  Stats stats();

  class Locked;

  // Whoever works on the table ahead of its steps, and finishes them late: see staged/member.h. It
  // is called with the lock held, and may throw only for want of memory.
  class Lookahead {
   public:
    // Someone else has the lock. Finishes what was put off, and for kAny takes back the rest.
    virtual void Yield(Locked& locked, Access access) = 0;
    // No step is swapping. Settles the swap of one that failed, as DeviceCache::Settle does.
    virtual void SettleSwap(Locked& locked) = 0;

   protected:
    ~Lookahead() = default;
  };

  // The table's lock, and what it guards, for work that takes several calls: checkpoints, and swaps
  // on an accelerator. Calling the Table's own methods meanwhile deadlocks.
  class Locked {
   public:
    // Only a Lookahead passes `holder`, and so gets the table as it left it.
    explicit Locked(Table& table, Access access = Access::kAny, const Lookahead* holder = nullptr)
        : table_(table), lock_(table.mutex_) {
      if (lookahead() != nullptr && lookahead() != holder) lookahead()->Yield(*this, access);
      if (access == Access::kAny) table.DetachFetched();
    }

    Rows& rows();       // Throws until the first Reset or Replace.
    RowStore& store();  // So does this, and if the contents are read-only.
    RowStore* store_if_writable() { return table_.store_; }
    LayerStates& layers() { return table_.layers_; }
    BatchQueue& batches() { return table_.batches_; }
    const TableConfig& config() const { return table_.config(); }
    Lookahead*& lookahead() { return table_.lookahead_; }  // Null if there is none.

    // The CPU backend's cache. Until the contents are replaced, any other memory is refused.
    void BindVariables(CacheBuffers buffers);
    // See BatchQueue::Enter and BeforeUpdate.
    RowStore& EnterBatch(BatchId batch, const Key* keys, size_t n);
    void BeforeUpdate(BatchId batch) { batches().BeforeUpdate(batch, store()); }
    void Fetch(BatchId batch, CacheBuffers buffers, const Key* keys, size_t n, float* values,
               int32_t* update_rows, bool* found);
    // Completes a read, if the table `reads_initial_rows`.
    void FillNotFound(const Key* keys, size_t n, std::byte* weights, const bool* found);
    // Turns the rows of padding keys into kNoRow.
    void MaskPadding(const Key* keys, size_t n, int32_t* rows) const;

    // The contents are now in a checkpoint: the next increment starts from here.
    void MarkSaved();
    // Puts new contents in place of the old, and ends the current batch. Anything but a RowStore
    // makes the table read-only.
    void Replace(std::unique_ptr<Rows> rows);

   private:
    friend class Table;

    RowStore& Acquire(BatchId batch, CacheBuffers buffers, const Key* keys, size_t n,
                      int32_t* rows);

    Table& table_;
    std::lock_guard<ForkSafeMutex> lock_;
  };

 private:
  void DetachFetched();

  const TableConfig config_;
  ForkSafeMutex variants_mutex_;
  std::list<TableConfig> variants_;  // What ConfigWith has made.
  std::atomic<const TableConfig*> current_{&config_};
  ForkSafeMutex mutex_;
  std::unique_ptr<Rows> rows_;
  RowStore* store_ = nullptr;  // `rows_`, if it can be written.
  std::atomic<int64_t> replacements_{0};
  BatchQueue batches_;
  const std::shared_ptr<SharedCounts> led_counts_ = std::make_shared<SharedCounts>();
  std::shared_ptr<SharedCounts> shared_counts_;
  LayerStates layers_;
  Lookahead* lookahead_ = nullptr;
  std::weak_ptr<FetchedRows> fetched_;  // Those that still read the cache.
};

}  // namespace mxrec
