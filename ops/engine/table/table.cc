#include "engine/table/table.h"

#include <algorithm>

#include "engine/base/error.h"
#include "engine/base/stages.h"
#include "engine/base/warning.h"
#include "engine/math/expand.h"
#include "engine/math/initializer.h"
#include "engine/math/magnitude.h"
#include "engine/math/segments.h"
#include "engine/table/fetched_rows.h"

namespace mxrec {

std::shared_mutex& ReplacementGate() {
  struct Gate : std::shared_mutex {};
  return OnePerProcess<Gate>();
}

Table::Table(TableConfig config) : config_(std::move(config)), batches_(config_) {}

const TableConfig& Table::ConfigWith(const std::vector<Slot>& slots) {
  if (config_.layout.slots() == slots) return config_;
  std::lock_guard lock(variants_mutex_);
  for (const TableConfig& variant : variants_) {
    if (variant.layout.slots() == slots) return variant;
  }
  TableConfig variant = config_;
  variant.layout = RecordLayout(config_.dim(), config_.value_dtype());
  for (const Slot& slot : slots)
    variant.layout.AddSlot(slot.name, slot.initial_value, slot.row_wise);
  return variants_.emplace_back(std::move(variant));
}

void Table::Reset() {
  const std::shared_lock gate(ReplacementGate());
  Locked(*this).Replace(std::make_unique<RowStore>(config_, config_.initializer.seed));
}

void Table::Observe(BatchId batch, const Key* keys, const int32_t* occurrences, size_t n,
                    int64_t time) {
  Locked locked(*this);
  StageTimer timer(Stage::kAcquire);
  locked.EnterBatch(batch, nullptr, 0).Observe(keys, occurrences, n, time);
}

void Table::Fetch(BatchId batch, CacheBuffers buffers, const Key* keys, size_t n, float* values,
                  int32_t* update_rows, bool* found) {
  Locked(*this).Fetch(batch, std::move(buffers), keys, n, values, update_rows, found);
}

std::shared_ptr<FetchedRows> Table::FetchInPlace(BatchId batch, CacheBuffers buffers,
                                                 const Key* keys, size_t n, int32_t* update_rows,
                                                 bool* found) {
  Locked locked(*this);
  const RowStore& store = locked.Acquire(batch, std::move(buffers), keys, n, update_rows);
  std::transform(update_rows, update_rows + n, found, [](int32_t row) { return row >= 0; });
  const auto fetched =
      std::make_shared<FetchedRows>(store.cached_weights(), store.buffers().owner, update_rows, n);
  fetched_ = fetched;
  locked.MaskPadding(keys, n, update_rows);
  return fetched;
}

void Table::DetachFetched() {
  if (const auto fetched = fetched_.lock()) {
    StageTimer timer(Stage::kGather);
    fetched->Detach();
  }
  fetched_.reset();
}

void Table::Locked::BindVariables(CacheBuffers buffers) {
  const std::vector<std::byte*>& bound = store().buffers().fields;
  if (!bound.empty() && bound[0] != buffers.fields[0]) {
    Fail(Code::kFailedPrecondition, "Table '", table_.config_.name,
         "' has the CPU backend, and its variable is on another device, so each step gets a copy "
         "and its update is lost. With an NpuOptimizer in the session's config, use "
         "init(backend='ascend'), or set its variable_placement to 'Host'.");
  }
  store().Bind(std::move(buffers));
}

RowStore& Table::Locked::Acquire(BatchId batch, CacheBuffers buffers, const Key* keys, size_t n,
                                 int32_t* rows) {
  BindVariables(std::move(buffers));
  RowStore& store = EnterBatch(batch, keys, n);
  SwapPlan plan;
  {
    StageTimer timer(Stage::kAcquire);
    plan = store.Plan(keys, n, rows);
  }
  StageTimer timer(Stage::kSwap);
  store.Swap(plan);
  return store;
}

void Table::Locked::Fetch(BatchId batch, CacheBuffers buffers, const Key* keys, size_t n,
                          float* values, int32_t* update_rows, bool* found) {
  const RowStore& store = Acquire(batch, std::move(buffers), keys, n, update_rows);
  StageTimer timer(Stage::kGather);
  GatherRows(store.cached_weights(), update_rows, n, values, found);
  MaskPadding(keys, n, update_rows);
}

void Table::Update(BatchId batch, const OptimizerSpec& optimizer,
                   const std::vector<std::byte*>& fields, const int32_t* rows,
                   const float* gradients, size_t n) {
  CheckIndices(rows, n, config_.cache_rows, "A gradient's cache row");
  Locked locked(*this);
  StageTimer timer(Stage::kUpdate);
  locked.BeforeUpdate(batch);
  if (optimizer.skip_non_finite && !AllFinite(gradients, n * config_.dim())) {
    ++locked.store().counters().skipped_updates;
    return;
  }
  ApplyUpdate(optimizer, fields, config_.dim(), locked.store().NextRounding(), rows, gradients, n);
}

void Table::Update(BatchId batch, const OptimizerSpec& optimizer,
                   const std::vector<std::byte*>& fields, const int32_t* rows,
                   const Segments& gradients) {
  CheckIndices(rows, gradients.size(), config_.cache_rows, "A gradient's cache row");
  Locked locked(*this);
  StageTimer timer(Stage::kUpdate);
  locked.BeforeUpdate(batch);
  ApplyUpdate(optimizer, fields, locked.store().NextRounding(), rows, gradients);
}

RowSums Table::Accumulate(BatchId batch, const int32_t* rows, const float* gradients, size_t n,
                          int64_t index, int64_t batches) {
  Locked locked(*this, Access::kKeepsRows);
  locked.BeforeUpdate(batch);
  RowSums& accumulated = batches_.back().accumulated;
  if (index == 0) accumulated = {};
  if (index != accumulated.batches()) {
    Fail(Code::kFailedPrecondition, "Table '", config_.name, "' holds the gradients of ",
         accumulated.batches(), " micro-batches, and its optimizer has counted ", index,
         ". After a restore or a failed step, run local_variables_initializer() to begin a new "
         "round.");
  }
  accumulated.Add(rows, gradients, n, config_.dim());
  return index + 1 == batches ? std::exchange(accumulated, {}) : RowSums();
}

std::shared_ptr<void> Table::LeaseRows(BatchId batch) {
  Locked locked(*this);
  locked.BeforeUpdate(batch);
  return batches_.Lease();
}

void Table::Read(const Key* keys, size_t n, float* values, bool* found) {
  const Field& weights = config_.layout.weights();
  const bool is_packed = weights.dtype != DType::kFloat32;
  std::vector<std::byte> packed(is_packed ? n * weights.bytes() : 0);
  std::byte* const stored = is_packed ? packed.data() : AsBytes(values);
  Locked locked(*this, Access::kKeepsRows);
  StageTimer timer(Stage::kRead);
  locked.rows().Read(keys, n, stored, found);
  locked.FillNotFound(keys, n, stored, found);
  if (is_packed) Widen(weights.dtype, stored, n, weights.width, values);
}

void Table::ReadAhead(const Key* keys, size_t n) {
  if (config_.ssd_rows == 0) return;
  Locked locked(*this, Access::kKeepsRows);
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
    Fail(Code::kInvalidArgument, "The access threshold of table '", config_.name, "' cannot be ",
         threshold, ". Pass a count, or 0 to stop the counting.");
  }
  if (config_.rec_sdk_admission && !config_.keeps_history()) {
    return Warn("Table '", config_.name,
                "' does not count its keys, so set_threshold does nothing. Give its lookups an "
                "access_threshold.");
  }
  if (threshold > 0 && !config_.keeps_history()) {
    Fail(Code::kFailedPrecondition, "Table '", config_.name,
         "' does not count its keys, so it cannot take a threshold. Give its lookups an "
         "access_threshold.");
  }
  Locked(*this, Access::kKeepsRows).store().SetAccessThreshold(threshold);
}

void Table::CountWith(Table& leader) {
  Locked locked(*this, Access::kKeepsRows);
  if (shared_counts_) return;
  shared_counts_ = leader.led_counts_;
  if (store_ != nullptr) store_->CountWith(shared_counts_);
}

Stats Table::stats() {
  Locked locked(*this, Access::kKeepsRows);
  if (store_ != nullptr) return store_->stats();
  return {{"keys", rows_ ? static_cast<int64_t>(rows_->size()) : 0}};
}

Rows& Table::Locked::rows() {
  if (table_.rows_ == nullptr) {
    Fail(Code::kFailedPrecondition, "Table '", table_.config_.name,
         "' is not initialized in this session. Run global_variables_initializer(), or restore a "
         "checkpoint. An export that is loaded with tf.saved_model.load must be frozen first, with "
         "`mx-rec freeze`.");
  }
  return *table_.rows_;
}

RowStore& Table::Locked::store() {
  rows();
  if (table_.store_ == nullptr) {
    Fail(Code::kFailedPrecondition, "Table '", table_.config_.name,
         "' was restored for reading only, because its graph had no training lookup. Build the "
         "training lookups before the restore.");
  }
  return *table_.store_;
}

RowStore& Table::Locked::EnterBatch(BatchId batch, const Key* keys, size_t n) {
  batches().Enter(batch, store(), keys, n);
  return store();
}

void Table::Locked::FillNotFound(const Key* keys, size_t n, std::byte* weights, const bool* found) {
  const TableConfig& config = table_.config_;
  if (!config.reads_initial_rows) return;
  const Initializer initializer(config, rows().seed());
  Initializer::Filler filler(initializer);
  const size_t bytes = config.layout.weights().bytes();
  for (size_t i = 0; i < n; ++i) {
    if (!found[i] && keys[i] != kNoKey) filler.Add(keys[i], weights + i * bytes);
  }
}

void Table::Locked::MaskPadding(const Key* keys, size_t n, int32_t* rows) const {
  const std::vector<Key>& padding = table_.config_.padding_keys;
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
  layers() = {};
  table_.rows_ = std::move(rows);
  table_.store_ = dynamic_cast<RowStore*>(table_.rows_.get());
  table_.current_ = table_.store_ != nullptr ? &table_.store_->config() : &table_.config_;
  if (table_.store_ != nullptr && table_.shared_counts_) {
    table_.store_->CountWith(table_.shared_counts_);
  }
  ++table_.replacements_;
}

}  // namespace mxrec
