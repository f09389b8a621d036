#include "engine/table/live.h"

#include <algorithm>
#include <atomic>
#include <functional>
#include <limits>
#include <numeric>
#include <optional>
#include <string>

#include "engine/base/error.h"
#include "engine/math/top_k.h"
#include "engine/table/weight_scan.h"

namespace mxrec {
namespace {

size_t ElementsOf(const std::vector<int64_t>& shape) {
  return std::accumulate(shape.begin(), shape.end(), size_t{1}, std::multiplies<>());
}

std::string ShapeText(const std::vector<int64_t>& shape) {
  std::string text;
  for (int64_t length : shape) text += (text.empty() ? "" : ", ") + std::to_string(length);
  return "[" + text + "]";
}

void CheckRange(const TableConfig& config, const Assignment& given, size_t n) {
  const DType dtype = config.layout.weights().dtype;
  const size_t dim = config.dim();
  for (size_t i = 0; dtype != DType::kFloat32 && i < n; ++i) {
    const float* value = FirstOverflow(dtype, given.rows + i * dim, dim);
    if (value == nullptr || given.keys[i] == kNoKey) continue;
    Fail(Code::kInvalidArgument, "Table '", config.name, "' was given the value ", *value,
         " for key ", given.keys[i], ", which is beyond the range of its ", NameOf(dtype),
         " rows. Scale the rows down, or give the table a value_dtype that holds them.");
  }
}

// The keys, with kNoKey for those of other ranks.
std::vector<Key> CheckedOwnKeys(const TableConfig& config, const Assignment& given) {
  const size_t n = ElementsOf(given.keys_shape);
  std::vector<int64_t> wanted = given.keys_shape;
  wanted.push_back(config.dim());
  if (given.rows_shape != wanted && n + ElementsOf(given.rows_shape) != 0) {
    Fail(Code::kInvalidArgument, "Table '", config.name, "' has dim ", config.dim(),
         ", and was given keys of shape ", ShapeText(given.keys_shape), " with rows of shape ",
         ShapeText(given.rows_shape), ". Give each key one row.");
  }
  CheckRange(config, given, n);
  std::vector<Key> keys(given.keys, given.keys + n);
  std::sort(keys.begin(), keys.end());
  const auto repeated = std::adjacent_find(keys.begin(), keys.end(),
                                           [](Key a, Key b) { return a == b && a != kNoKey; });
  if (repeated != keys.end()) {
    Fail(Code::kInvalidArgument, "Table '", config.name, "' was given several rows for key ",
         *repeated, ". Give each key once.");
  }
  const bool is_split = config.ranks > 1 && !config.replicated;
  std::transform(given.keys, given.keys + n, keys.begin(), [&](Key key) {
    return !is_split || static_cast<int>(OwnerOf(key, config.ranks)) == config.rank ? key : kNoKey;
  });
  return keys;
}

RowStore& EditedStore(const Table& table, Table::Locked& locked) {
  locked.rows();
  if (locked.store_if_writable() == nullptr) {
    Fail(Code::kFailedPrecondition, "Table '", table.config().name,
         "' was restored for reading only, because nothing in its graph changed it. Build the op "
         "of assign or remove before the session first runs.");
  }
  return locked.store();
}

// A step that is over has no claim on its keys, or a resume would change which are evicted.
RowStore& CheckedStore(const Table& table, Table::Locked& locked, const std::vector<Key>& keys,
                       const Assignment& given) {
  RowStore& store = EditedStore(table, locked);
  if (locked.batches().back().accumulated.batches() == 0) store.StopSparingStep();
  store.CheckAssign(keys.data(), keys.size(), given.cache_on_host);
  return store;
}

// The sums go by cache row, which these keys may be about to lose.
void DropAccumulated(Table::Locked& locked, const Key* keys, size_t n) {
  RowSums& accumulated = locked.batches().back().accumulated;
  for (size_t i = 0; i < n && !accumulated.rows().empty(); ++i) {
    accumulated.Drop(locked.store().CacheRowOf(keys[i]), locked.store().config().dim());
  }
}

void ScanWeights(const Table& table, Table::Locked& locked, size_t workers, WeightScan::Sink sink) {
  const Field& weights = table.config().layout.weights();
  WeightScan scan(weights, workers, std::move(sink));
  if (RowStore* store = locked.store_if_writable()) return store->ScanWeights(scan);
  locked.rows().ScanRecords(Selection::kAll, scan.OfRecords(weights.bytes()));
}

// In place, a cycle of the permutation at a time.
void SortByKey(Key* keys, float* rows, size_t n, size_t dim, const Strings& strings,
               Strings* sorted_strings) {
  std::vector<std::pair<Key, size_t>> order(n);
  for (size_t i = 0; i < n; ++i) order[i] = {keys[i], i};
  std::sort(order.begin(), order.end());
  for (size_t i = 0; i < strings.size(); ++i) sorted_strings->Add(strings[order[i].second]);
  std::vector<float> held(dim);
  for (size_t start = 0; start < n; ++start) {
    keys[start] = order[start].first;
    if (order[start].second == start) continue;
    CopyRow(held.data(), rows + start * dim, dim);
    for (size_t to = start, from = n; from != start; to = from) {
      from = std::exchange(order[to].second, to);
      CopyRow(rows + to * dim, from == start ? held.data() : rows + from * dim, dim);
    }
  }
}

}  // namespace

void CheckAssignment(Table& table, const Assignment& assignment) {
  const std::vector<Key> keys = CheckedOwnKeys(table.config(), assignment);
  Table::Locked locked(table);
  CheckedStore(table, locked, keys, assignment);
}

size_t AssignRows(Table& table, const Assignment& assignment) {
  const std::vector<Key> keys = CheckedOwnKeys(table.config(), assignment);
  const size_t n = keys.size();
  const Field& weights = table.config().layout.weights();
  const std::byte* rows = AsBytes(assignment.rows);
  std::vector<std::byte> narrowed;
  if (weights.dtype != DType::kFloat32) {
    narrowed.resize(n * weights.bytes());
    Narrow(weights.dtype, assignment.rows, n, weights.width, narrowed.data());
    rows = narrowed.data();
  }
  Table::Locked locked(table);
  RowStore& store = CheckedStore(table, locked, keys, assignment);
  locked.batches().End();
  store.MakeRoomFor(keys.data(), n);
  const size_t before = store.size();
  const std::vector<Key> held = store.AddAbsent(keys.data(), rows, n);
  store.KeepStrings(assignment.strings.data(), assignment.strings.size());
  DropAccumulated(locked, held.data(), n);
  store.Overwrite(held.data(), rows, n, assignment.cache_on_host);
  store.Unhide(keys.data(), n);
  return store.size() - before;
}

size_t RemoveKeys(Table& table, const Key* keys, size_t n) {
  Table::Locked locked(table);
  RowStore& store = EditedStore(table, locked);
  locked.batches().End();
  DropAccumulated(locked, keys, n);
  return store.Erase(keys, n);
}

ExportedRows ExportRows(Table& table) {
  const size_t dim = table.config().dim();
  ExportedRows all;
  Strings strings;
  {
    Table::Locked locked(table, Access::kKeepsRows);
    const size_t most = locked.rows().size();
    all.keys = Pages(most * sizeof(Key));
    all.rows = Pages(most * dim * sizeof(float));
    std::atomic<size_t> size{0};
    ScanWeights(table, locked, Threads(),
                [&](size_t, const Key* keys, const float* const* rows, size_t n) {
                  const size_t first = size.fetch_add(n);
                  if (first + n > most) Fail(Code::kInternal, "A scan gave a key twice.");
                  std::copy_n(keys, n, all.keys.as<Key>() + first);
                  float* const out = all.rows.as<float>() + first * dim;
                  for (size_t i = 0; i < n; ++i) CopyRow(out + i * dim, rows[i], dim);
                });
    all.size = size;
    if (table.config().keep_strings)
      strings = locked.rows().StringsOf(all.keys.as<Key>(), all.size);
  }
  SortByKey(all.keys.as<Key>(), all.rows.as<float>(), all.size, dim, strings, &all.strings);
  return all;
}

std::vector<int64_t> SearchShape(const TableConfig& config, std::vector<int64_t> shape, int64_t k) {
  if (shape.empty() || shape.back() != config.dim()) {
    Fail(Code::kInvalidArgument, "Table '", config.name, "' has dim ", config.dim(),
         ", and top_k was given queries of shape ", ShapeText(shape),
         ". Give their last axis that length.");
  }
  if (k < 0 || k > std::numeric_limits<int32_t>::max()) {
    Fail(Code::kInvalidArgument, "k of top_k of table '", config.name, "' is ", k,
         ". Pass a count from 0 to ", std::numeric_limits<int32_t>::max(), ".");
  }
  shape.back() = k;
  return shape;
}

Strings SearchRows(Table& table, const float* queries, size_t n, size_t k, float* scores,
                   Key* keys) {
  const Matrix matrix{queries, n, static_cast<size_t>(table.config().dim())};
  std::vector<std::optional<TopK>> best(Threads());
  best[0].emplace(matrix, k);
  Table::Locked locked(table, Access::kKeepsRows);
  locked.rows();
  if (n == 0 || k == 0) return {};
  ScanWeights(table, locked, best.size(),
              [&](size_t worker, const Key* own, const float* const* rows, size_t count) {
                if (!best[worker]) best[worker].emplace(matrix, k);
                best[worker]->Add(own, rows, count);
              });
  for (size_t worker = 1; worker < best.size(); ++worker) {
    if (best[worker]) best[0]->Merge(*best[worker]);
  }
  best[0]->Write(scores, keys);
  return table.config().keep_strings ? locked.rows().StringsOf(keys, n * k) : Strings();
}

}  // namespace mxrec
