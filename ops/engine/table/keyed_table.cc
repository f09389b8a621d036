#include "engine/table/keyed_table.h"

#include <algorithm>
#include <cstring>

#include "engine/base/error.h"
#include "engine/base/pages.h"
#include "engine/base/stages.h"
#include "engine/math/dedup.h"
#include "engine/math/expand.h"
#include "engine/math/vector.h"

namespace mxrec {

struct KeyedState {
  bool is_preallocated = false;

  // The last lookup's keys that take a gradient, and their cache rows. While that batch is current,
  // an update of just those keys needs no second search.
  BatchId batch = 0;
  std::vector<Key> keys;
  std::vector<int32_t> rows;

  int64_t optimizer = 0;  // Whose slots the table has. 0 after a reset or a restore.
  std::vector<int64_t> earlier_optimizers;
};

namespace {

void CheckDistinct(const TableConfig& config, const Key* keys, size_t n) {
  thread_local Dedup dedup;
  std::vector<int32_t> inverse_indices(n);
  dedup.Begin(n);
  dedup.Add(keys, n, inverse_indices.data());
  if (dedup.size() == n) return;
  Fail(Code::kInvalidArgument, "Table '", config.name, "' was given ", n, " rows for ",
       dedup.size(), " keys. Give each key once.");
}

// A slot that `from` has too keeps its values, unless no update has changed them.
void ConvertRecord(const RecordLayout& from, const std::byte* record, const RecordLayout& to,
                   bool keeps_values, std::byte* out) {
  std::memcpy(out, to.initial_record(), to.record_bytes());
  std::memcpy(out, record, to.weights().bytes());
  for (size_t t = 1; keeps_values && t < to.size(); ++t) {
    for (size_t f = 1; f < from.size(); ++f) {
      const size_t offset = from[f].offset, bytes = from[f].bytes();
      if (from[f].name != to[t].name || bytes != to[t].bytes()) continue;
      if (std::memcmp(record + offset, from.initial_record() + offset, bytes) == 0) continue;
      // A variable's accumulator can be 0, where a table's starts with Adagrad's epsilon.
      const auto* saved = reinterpret_cast<const float*>(record + offset);
      float* kept = AsFloats(out + to[t].offset);
      for (size_t c = 0; c < bytes / sizeof(float); ++c) {
        if (saved[c] != 0) kept[c] = saved[c];
      }
    }
  }
}

}  // namespace

KeyedState& KeyedTable::state() { return MadeIfNull(locked_.layers().keyed); }

RowStore& KeyedTable::Bound() {
  RowStore& store = locked_.store();
  if (store.buffers().owner) return store;
  const TableConfig& config = store.config();
  const auto fields = std::make_shared<std::vector<Pages>>();
  CacheBuffers buffers{{}, fields};
  for (size_t f = 0; f < config.layout.size(); ++f) {
    const Pages& pages = fields->emplace_back(config.cache_rows * config.layout[f].bytes());
    buffers.fields.push_back(pages.as<std::byte>());
  }
  store.Bind(std::move(buffers));
  return store;
}

// The cache may hold rows by now, so each page is written with what it has.
void KeyedTable::Preallocate() {
  constexpr size_t kPageBytes = 4096;
  const RowStore& store = Bound();
  if (std::exchange(state().is_preallocated, true)) return;
  const TableConfig& config = store.config();
  for (size_t f = 0; f < config.layout.size(); ++f) {
    volatile std::byte* field = store.buffers().fields[f];
    const size_t bytes = store.cache_rows() * config.layout[f].bytes();
    for (size_t i = 0; i < bytes; i += kPageBytes) field[i] = field[i];
  }
}

void KeyedTable::Observe(const Key* keys, const int32_t* occurrences, size_t n, int64_t time) {
  StageTimer timer(Stage::kAcquire);
  RowStore& store = locked_.store();
  if (store.schedule().waits) {
    locked_.batches().End();
    store.Evict();
  }
  store.Observe(keys, occurrences, n, time);
}

void KeyedTable::LookUp(const Key* keys, size_t n, float* values, int32_t* targets, bool* found) {
  RowStore& store = Bound();
  KeyedState& last = state();
  const BatchId batch = NewBatchId();
  locked_.Fetch(batch, store.buffers(), keys, n, values, targets, found);
  last.keys.resize(n);
  last.rows.resize(n);
  size_t kept = 0;
  for (size_t i = 0; i < n; ++i) {
    if (targets[i] == kNoRow) continue;
    last.keys[kept] = keys[i];
    last.rows[kept++] = std::exchange(targets[i], static_cast<int32_t>(i));
  }
  last.keys.resize(kept);
  last.batch = batch;
}

void KeyedTable::Claim(const SlotClaim& claim) {
  if (claim.slots.empty() || state().optimizer == claim.optimizer) return;
  std::vector<int64_t> earlier = state().earlier_optimizers;
  if (std::count(earlier.begin(), earlier.end(), claim.optimizer) != 0) {
    Fail(Code::kFailedPrecondition, "Table '", table_.config().name,
         "' holds the slots of one optimizer, and another has taken them over since this one last "
         "updated it. Give the table to one optimizer, or let all but one use tables=SGD().");
  }
  if (state().optimizer != 0) earlier.push_back(state().optimizer);
  const bool keeps_values = state().optimizer == 0 && !claim.is_new;
  const TableConfig& config = table_.ConfigWith(claim.slots);
  if (&config != &locked_.store().config() || !keeps_values) ChangeSlots(config, keeps_values);
  state().optimizer = claim.optimizer;
  state().earlier_optimizers = std::move(earlier);
}

void KeyedTable::ChangeSlots(const TableConfig& config, bool keeps_values) {
  RowStore& old = locked_.store();
  const RecordLayout &from = old.config().layout, &to = config.layout;
  auto store = std::make_unique<RowStore>(config, old.seed());
  store->LoadHistory(nullptr, 0, old.clock());
  std::vector<std::byte> converted;
  old.ScanRecords(Selection::kAll, [&](const Key* keys, const std::byte* records, size_t n) {
    converted.resize(n * to.record_bytes());
    for (size_t i = 0; i < n; ++i) {
      ConvertRecord(from, records + i * from.record_bytes(), to, keeps_values,
                    &converted[i * to.record_bytes()]);
    }
    store->Load(keys, converted.data(), n);
    if (config.keep_strings) store->KeepStrings(keys, old.StringsOf(keys, n));
  });
  old.ScanHistory(Selection::kAll, [&](const KeyHistory* entries, size_t n) {
    store->LoadHistory(entries, n, old.clock());
  });
  store->FinishLoad({old.state()});
  if (store->access_threshold() != old.access_threshold()) {
    store->SetAccessThreshold(old.access_threshold());
  }
  store->schedule() = old.schedule();
  store->counters() = old.counters();
  locked_.Replace(std::move(store));
}

// Calls `write(rows, values, n)` for the keys that have a row, a cacheful at a time. The table's
// counters are of lookups, so they do not see this.
template <typename Write>
void KeyedTable::WithCachedRows(const Key* keys, const float* values, size_t n, Write write) {
  RowStore& store = Bound();
  const size_t dim = store.config().dim(), most = store.cache_rows();
  std::vector<Key> held;
  std::vector<float> held_values;
  std::vector<int32_t> rows;
  for (size_t begin = 0; begin < n; begin += most) {
    const size_t count = std::min(most, n - begin);
    const Counters before = store.counters();
    locked_.EnterBatch(NewBatchId(), keys + begin, count);
    const std::vector<uint32_t> places = store.PlacesOfHeld(keys + begin, count);
    const float* part = values + begin * dim;
    held.clear();
    for (uint32_t place : places) held.push_back(keys[begin + place]);
    if (places.size() != count) {
      held_values.clear();
      for (uint32_t place : places) {
        held_values.insert(held_values.end(), part + place * dim, part + (place + 1) * dim);
      }
      part = held_values.data();
    }
    rows.resize(held.size());
    store.Swap(store.Plan(held.data(), held.size(), rows.data()));
    for (const auto counter : {&Counters::steps, &Counters::cache_hits, &Counters::ddr_hits,
                               &Counters::ssd_hits, &Counters::peak_step_keys}) {
      store.counters().*counter = before.*counter;
    }
    write(rows.data(), part, rows.size());
  }
}

void KeyedTable::Update(const OptimizerSpec& optimizer, float decay, const Key* keys,
                        const float* gradients, size_t n) {
  StageTimer timer(Stage::kUpdate);
  RowStore& store = Bound();
  const TableConfig& config = store.config();
  const size_t dim = config.dim();
  std::vector<std::byte*> fields = store.buffers().fields;
  if (optimizer.slots() != 0 && fields.size() != 1 + optimizer.slots()) {
    Fail(Code::kInvalidArgument, "Table '", config.name, "' has ", fields.size() - 1,
         " slots, and its update needs ", optimizer.slots(), ".");
  }
  fields.resize(1 + optimizer.slots());
  for (size_t f = 1; f < fields.size(); ++f) {
    const size_t width = optimizer.IsRowWise(f) ? 1 : dim;
    if (config.layout[f].width == width) continue;
    Fail(Code::kInvalidArgument, "Slot '", config.layout[f].name, "' of table '", config.name,
         "' has ", config.layout[f].width, " values for a key, and its update needs ", width, ".");
  }
  OptimizerSpec decaying = optimizer;
  if (decay != 0) decaying.decay = decay;
  const Rounding rounding = store.NextRounding();
  const auto apply = [&](const int32_t* rows, const float* values, size_t count) {
    ApplyUpdate(decaying, fields, dim, rounding, rows, values, count);
  };
  const KeyedState& last = state();
  if (locked_.batches().back().id == last.batch &&
      std::equal(keys, keys + n, last.keys.begin(), last.keys.end())) {
    locked_.BeforeUpdate(last.batch);
    return apply(last.rows.data(), gradients, n);
  }
  CheckDistinct(config, keys, n);
  std::vector<Key> trained(keys, keys + n);
  for (Key& key : trained) {
    if (std::binary_search(config.padding_keys.begin(), config.padding_keys.end(), key)) {
      key = kNoKey;
    }
  }
  WithCachedRows(trained.data(), gradients, n, apply);
}

}  // namespace mxrec
