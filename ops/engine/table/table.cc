#include "engine/table/table.h"

#include <algorithm>

#include "engine/base/error.h"
#include "engine/base/stages.h"
#include "engine/base/warning.h"
#include "engine/math/expand.h"

namespace mxrec {

Table::Table(TableOptions options) : options_(std::move(options)), batches_(options_) {}

void Table::Reset() {
  Locked(*this).Replace(std::make_unique<RowStore>(options_, options_.initializer.seed));
}

void Table::Observe(BatchId batch, const Key* keys, const int32_t* occurrences, size_t n,
                    int64_t time) {
  Locked locked(*this);
  StageTimer timer(Stage::kAcquire);
  locked.EnterBatch(batch, nullptr, 0).Observe(keys, occurrences, n, time);
}

void Table::Fetch(BatchId batch, Planes planes, const Key* keys, size_t n, float* values,
                  int32_t* update_rows, bool* found) {
  Locked locked(*this);
  RowStore& store = locked.EnterBatch(batch, keys, n);
  const Matrix cache{planes.data[0], static_cast<size_t>(options_.cache_rows),
                     static_cast<size_t>(options_.dim)};
  store.Bind(std::move(planes));
  SwapPlan plan;
  {
    StageTimer timer(Stage::kAcquire);
    plan = store.Plan(keys, n, update_rows);
  }
  {
    StageTimer timer(Stage::kSwap);
    store.Swap(plan);
  }
  StageTimer timer(Stage::kGather);
  GatherRows(cache, update_rows, n, values, found);
  locked.MaskPadding(keys, n, update_rows);
}

void Table::Update(BatchId batch, const UpdateRule& rule, const std::vector<float*>& planes,
                   const int32_t* rows, const float* gradients, size_t n) {
  CheckIndices(rows, n, options_.cache_rows, "A gradient's cache row");
  Locked locked(*this);
  StageTimer timer(Stage::kUpdate);
  locked.BeforeUpdate(batch);
  if (rule.skip_non_finite && !AllFinite(gradients, n * options_.dim)) {
    ++locked.store().counters().skipped_updates;
    return;
  }
  ApplyUpdate(rule, planes, options_.dim, rows, gradients, n);
}

RowSums Table::Accumulate(BatchId batch, const int32_t* rows, const float* gradients, size_t n,
                          int64_t place, int64_t batches) {
  Locked locked(*this);
  locked.BeforeUpdate(batch);
  RowSums& accumulated = batches_.back().accumulated;
  if (place == 0) accumulated = {};
  if (place != accumulated.batches()) {
    Fail(Code::kFailedPrecondition, "Table '", options_.name, "' holds the gradients of ",
         accumulated.batches(), " micro-batches, and its optimizer has counted ", place,
         ". After a restore or a failed step, run local_variables_initializer() to begin a new "
         "round.");
  }
  accumulated.Add(rows, gradients, n, options_.dim);
  return place + 1 == batches ? std::exchange(accumulated, {}) : RowSums();
}

std::shared_ptr<void> Table::LeaseRows(BatchId batch) {
  Locked locked(*this);
  locked.BeforeUpdate(batch);
  return batches_.Lease();
}

void Table::Read(const Key* keys, size_t n, float* values, bool* found) {
  Locked locked(*this);
  StageTimer timer(Stage::kRead);
  locked.rows().Read(keys, n, values, found);
}

void Table::ReadAhead(const Key* keys, size_t n) {
  if (options_.ssd_rows == 0) return;
  Locked locked(*this);
  if (store_ != nullptr) store_->ReadAhead(keys, n);
}

size_t Table::Evict() {
  Locked locked(*this);
  RowStore& store = locked.store();
  batches_.End();
  store.schedule().waits = batches_.back().accumulated.batches() > 0;
  return store.schedule().waits ? 0 : store.Evict();
}

void Table::SetAccessThreshold(int64_t threshold) {
  if (threshold < 0) {
    Fail(Code::kInvalidArgument, "The access threshold of table '", options_.name, "' cannot be ",
         threshold, ". Pass a count, or 0 to stop the counting.");
  }
  if (options_.rec_sdk_admission && !options_.keeps_history()) {
    return Warn("Table '", options_.name,
                "' does not count its keys, so set_threshold does nothing. Give its lookups an "
                "access_threshold.");
  }
  if (threshold > 0 && !options_.keeps_history()) {
    Fail(Code::kFailedPrecondition, "Table '", options_.name,
         "' does not count its keys, so it cannot take a threshold. Give its lookups an "
         "access_threshold.");
  }
  Locked(*this).store().SetAccessThreshold(threshold);
}

void Table::CountWith(Table& leader) {
  Locked locked(*this);
  if (shared_counts_) return;
  shared_counts_ = leader.led_counts_;
  if (store_ != nullptr) store_->CountWith(shared_counts_);
}

Stats Table::stats() {
  Locked locked(*this);
  if (store_ != nullptr) return store_->stats();
  return {{"keys", rows_ ? static_cast<int64_t>(rows_->size()) : 0}};
}

Rows& Table::Locked::rows() {
  if (!initialized()) {
    Fail(Code::kFailedPrecondition, "Table '", table_.options_.name,
         "' is not initialized in this session. Run global_variables_initializer(), or restore a "
         "checkpoint. An export that is loaded with tf.saved_model.load must be frozen first, with "
         "`mx-rec freeze`.");
  }
  return *table_.rows_;
}

RowStore& Table::Locked::store() {
  rows();
  if (table_.store_ == nullptr) {
    Fail(Code::kFailedPrecondition, "Table '", table_.options_.name,
         "' was restored for reading only, because its graph had no training lookup. Build the "
         "training lookups before the restore.");
  }
  return *table_.store_;
}

RowStore& Table::Locked::EnterBatch(BatchId batch, const Key* keys, size_t n) {
  batches().Enter(batch, store(), keys, n);
  return store();
}

void Table::Locked::MaskPadding(const Key* keys, size_t n, int32_t* rows) const {
  const std::vector<Key>& padding = table_.options_.padding_keys;
  if (padding.empty()) return;
  for (size_t i = 0; i < n; ++i) {
    if (std::binary_search(padding.begin(), padding.end(), keys[i])) rows[i] = kNoRow;
  }
}

void Table::Locked::MarkSaved() {
  if (table_.store_ != nullptr) table_.store_->MarkSaved();
  batches().back().was_saved = true;
}

void Table::Locked::Replace(std::unique_ptr<Rows> rows) {
  batches().End();
  batches().back() = {};
  table_.attached_.clear();
  table_.rows_ = std::move(rows);
  table_.store_ = dynamic_cast<RowStore*>(table_.rows_.get());
  if (table_.store_ != nullptr && table_.shared_counts_) {
    table_.store_->CountWith(table_.shared_counts_);
  }
  ++table_.replacements_;
}

}  // namespace mxrec
