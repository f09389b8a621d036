#include "engine/ranks/service.h"

#include <algorithm>

#include "engine/base/error.h"
#include "engine/math/expand.h"
#include "engine/math/magnitude.h"

namespace mxrec {
namespace {

RowStore& BoundStore(const Table& table, Table::Locked& locked) {
  if (locked.store().buffers().fields.empty()) {
    Fail(Code::kFailedPrecondition, "Table '", table.config().name,
         "' was emptied or restored while other ranks trained it. Initialize or restore it on all "
         "ranks at the same step.");
  }
  return locked.store();
}

// Brings the keys into the cache, a cacheful at a time, and calls `use(begin, n, rows)` on each.
template <typename Use>
void WithRows(Table::Locked& locked, const Key* keys, size_t n, const Use& use) {
  const size_t most = locked.store().cache_rows();
  std::vector<int32_t> rows(std::min(n, most));
  for (size_t begin = 0; begin < n; begin += most) {
    const size_t count = std::min(most, n - begin);
    RowStore& store = locked.EnterBatch(NewBatchId(), keys + begin, count);
    --store.counters().steps;
    store.Swap(store.Plan(keys + begin, count, rows.data()));
    use(begin, count, rows.data());
  }
}

// Leaves out the keys with no row to write, which are few.
void Apply(Table& table, Table::Locked& locked, const OptimizerSpec& optimizer,
           const std::vector<std::byte*>& buffers, const Key* keys, const float* gradients,
           size_t n) {
  const size_t dim = table.config().dim();
  const Rounding rounding = locked.store().NextRounding();
  WithRows(locked, keys, n, [&](size_t begin, size_t count, int32_t* rows) {
    locked.MaskPadding(keys + begin, count, rows);
    for (size_t first = 0; first < count;) {
      const size_t end = std::find(rows + first, rows + count, kNoRow) - rows;
      ApplyUpdate(optimizer, buffers, dim, rounding, rows + first,
                  gradients + (begin + first) * dim, end - first);
      first = end + 1;
    }
  });
}

}  // namespace

bool IsBound(Table& table) {
  Table::Locked locked(table);
  return locked.store_if_writable() != nullptr && !locked.store().buffers().fields.empty();
}

void Pull(Table& table, const KeyCounts& seen, float* values, bool* found) {
  Table::Locked locked(table);
  RowStore& store = BoundStore(table, locked);
  store.Observe(seen.keys, seen.counts, seen.n, seen.time);
  const Matrix cache = store.cached_weights();
  WithRows(locked, seen.keys, seen.n, [&](size_t begin, size_t count, int32_t* rows) {
    GatherRows(cache, rows, count, values + begin * cache.dim, found + begin);
  });
}

void Push(Table& table, const OptimizerSpec& optimizer, const std::vector<size_t>& fields,
          const Key* keys, const float* gradients, size_t n) {
  Table::Locked locked(table);
  RowStore& store = BoundStore(table, locked);
  const size_t dim = table.config().dim();
  std::vector<std::byte*> buffers;
  for (size_t field : fields) {
    if (field >= store.buffers().fields.size() || (field == 0) != buffers.empty()) break;
    if (store.config().layout[field].width != (optimizer.IsRowWise(buffers.size()) ? 1 : dim))
      break;
    buffers.push_back(store.buffers().fields[field]);
  }
  if (buffers.size() != fields.size() || buffers.size() != 1 + optimizer.slots()) {
    Fail(Code::kInvalidArgument, "Table '", table.config().name,
         "' lacks the slots of another rank's optimizer. Give every rank the same one.");
  }
  if (optimizer.skip_non_finite && !AllFinite(gradients, n * dim)) {
    ++store.counters().skipped_updates;
    return;
  }
  std::vector<Key> held;
  if (table.config().eviction_threshold != kOff || table.config().evicts_when_full) {
    // A key that was evicted while its gradient waited must not come back.
    std::vector<float> values(n * dim);
    const auto found = std::make_unique<bool[]>(n);
    store.Read(keys, n, AsBytes(values.data()), found.get());
    for (size_t i = 0; i < n; ++i) held.push_back(found[i] ? keys[i] : kNoKey);
    keys = held.data();
  }
  Apply(table, locked, optimizer, buffers, keys, gradients, n);
}

void AddDifferences(Table& table, const KeyCounts& seen, const float* differences) {
  Table::Locked locked(table);
  RowStore& store = BoundStore(table, locked);
  store.Observe(seen.keys, seen.counts, seen.n, seen.time);
  OptimizerSpec adding;
  adding.learning_rate = -1;
  Apply(table, locked, adding, {store.buffers().fields[0]}, seen.keys, differences, seen.n);
}

}  // namespace mxrec
