#include "engine/table/batch.h"

#include <algorithm>
#include <atomic>

#include "engine/base/error.h"

namespace mxrec {

BatchId NewBatchId() {
  static std::atomic<BatchId> last{0};
  return ++last;
}

void BatchQueue::Enter(BatchId id, RowStore& store, const Key* keys, size_t n) {
  const bool keeps_pins = KeepsPins(id);
  store.counters().steps += EnterRehearsed(id, keys, n);
  if (keeps_pins) return;
  store.UnpinAll();
  if (store.schedule().waits) store.Evict();
}

bool BatchQueue::KeepsPins(std::optional<BatchId> id) const {
  return (id && batch_->id == id) || batch_->accumulated.batches() > 0;
}

bool BatchQueue::EnterRehearsed(BatchId id, const Key* keys, size_t n) {
  Batch& batch = *batch_;
  const bool begins = batch.id != id;
  if (begins) {
    if (std::find(ended_.begin(), ended_.end(), id) != ended_.end()) RefuseOverlap();
    End();
    batch.id = id;
    if (batch.accumulated.batches() == 0) {
      batch.pinned_keys.clear();
      batch.was_saved = false;
    }
  }
  if (config_.max_increments > 0) batch.pinned_keys.insert(batch.pinned_keys.end(), keys, keys + n);
  return begins;
}

void BatchQueue::CheckCurrent(BatchId id) const {
  if (batch_->id != id) RefuseOverlap();
}

void BatchQueue::BeforeUpdate(BatchId id, RowStore& store) {
  CheckCurrent(id);
  if (batch_->was_saved) store.SetDirty(batch_->pinned_keys.data(), batch_->pinned_keys.size());
}

void BatchQueue::End() {
  if (batch_.use_count() > 1) RefuseOverlap();
  if (batch_->id) ended_[ends_++ % ended_.size()] = std::exchange(batch_->id, std::nullopt);
}

void BatchQueue::RefuseOverlap() const {
  Fail(Code::kFailedPrecondition, "Table '", config_.name,
       "' refused a step, because the cache rows now belong to another. Run one training step at a "
       "time, with the lookup and its update in the same Session.run, and evict or restore only "
       "between steps.");
}

}  // namespace mxrec
