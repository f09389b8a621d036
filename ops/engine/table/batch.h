#pragma once

#include <array>
#include <cstdint>
#include <memory>
#include <optional>
#include <vector>

#include "engine/table/row_store.h"
#include "engine/table/row_sums.h"

namespace mxrec {

// Names a batch. Those of NewBatchId are positive, and never repeat in a process. Negative ones are
// left to callers that have a numbering of their own.
using BatchId = int64_t;
BatchId NewBatchId();

// Names a swap or an update across the ops that carry it out. Like a BatchId it never repeats, so
// one from before a restore matches none after it.
using Ticket = int64_t;
constexpr Ticket kNoTicket = 0;
inline Ticket NewTicket() { return NewBatchId(); }

// A swap that a device has yet to confirm. See DeviceCache.
struct PendingSwap {
  Ticket ticket = kNoTicket;
  SwapPlan plan;
  bool is_exchanged = false;
  std::vector<std::byte> incoming;  // The only sure copy of these records, once they are exchanged.
};

// What a table holds for one training step, from its first fetch to its last update.
struct Batch {
  std::optional<BatchId> id;     // None once it has ended.
  std::vector<Key> pinned_keys;  // Listed only if saves are incremental.
  bool was_saved = false;        // A save has cleared their dirty bits, which an update must set.
  RowSums accumulated;           // While it has any, the next batch takes over it and the pins.
  PendingSwap swap;
};

// A table's batches, in a queue of depth one: a batch ends when the next begins, and from then on
// its calls are refused. Not thread-safe: Table has the lock.
class BatchQueue {
 public:
  explicit BatchQueue(const TableConfig& config) : config_(config) {}

  // The batch that began last. It holds its pins until the next begins, even if it has ended.
  Batch& back() { return *batch_; }

  // Joins the batch, or begins it and releases the pins of the one before. `keys` are those that it
  // is about to plan. Throws if it has ended, or if the one before is leased.
  void Enter(BatchId id, RowStore& store, const Key* keys, size_t n);
  // Whether Enter would leave the pins as they are.
  bool KeepsPins(std::optional<BatchId> id) const;
  // Enter, for a batch that is rehearsed: the rehearsal has released the pins, and the step is not
  // counted yet. Returns whether the batch begins here.
  bool EnterRehearsed(BatchId id, const Key* keys, size_t n);
  // Throws unless `id` is the current batch.
  void CheckCurrent(BatchId id) const;
  // The same, ahead of a write to its rows, which the next incremental save must see.
  void BeforeUpdate(BatchId id, RowStore& store);
  // The current batch cannot end while the result lives. Any thread may drop it, without the lock.
  std::shared_ptr<void> Lease() const { return batch_; }
  // Ends the current batch, if there is one. Throws if it is leased.
  void End();

 private:
  [[noreturn]] void RefuseOverlap() const;

  const TableConfig& config_;
  const std::shared_ptr<Batch> batch_ = std::make_shared<Batch>();  // Reused, for its buffers.
  std::array<std::optional<BatchId>, 64> ended_;                    // A ring of the latest.
  size_t ends_ = 0;
};

}  // namespace mxrec
