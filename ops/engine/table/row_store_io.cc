// Reading, saving and loading. Training is in row_store.cc.

#include <algorithm>

#include "engine/base/error.h"
#include "engine/base/parallel.h"
#include "engine/math/vector.h"
#include "engine/table/row_store.h"

namespace mxrec {
namespace {

constexpr size_t kScanBufferBytes = size_t{1} << 20;

// The keys of a batch that are on SSD.
struct SsdSubset {
  SsdSubset(const Key* all_keys, const Location* all_locations, size_t n) {
    for (size_t i = 0; i < n; ++i) {
      if (!OnSsd(all_locations[i])) continue;
      places.push_back(i);
      keys.push_back(all_keys[i]);
      locations.push_back(all_locations[i]);
    }
  }

  std::vector<size_t> places;
  std::vector<Key> keys;
  std::vector<Location> locations;
};

}  // namespace

void RowStore::RequirePlanes() const {
  if (cache_.size() == 0 || planes_.data.size() == options_.planes()) return;
  Fail(Code::kFailedPrecondition, "The cached rows of table '", options_.name,
       "' are on a device, and were read with no copy on the host.");
}

std::vector<float> RowStore::ReadFromSsd(const Key* keys, const Location* locations, size_t n) {
  std::vector<float> records(n * options_.record_floats());
  if (n != 0) ssd_->Read(keys, locations, n, records.data());
  return records;
}

void RowStore::ReadAhead(const Key* keys, size_t n) {
  if (!ssd_ || ssd_->size() == 0) return;
  std::vector<Location> locations(n);
  index_.Find(keys, n, locations.data());
  const SsdSubset subset(keys, locations.data(), n);
  ssd_->ReadAhead(subset.keys.data(), subset.locations.data(), subset.keys.size());
}

// Fills `out` [n, planes * dim] with the start of each record. Those that are nowhere give zeros,
// and so do cached ones unless `with_cache`.
void RowStore::CopyOut(const Key* keys, const Location* locations, size_t n, size_t planes,
                       bool with_cache, float* out) {
  const size_t dim = options_.dim, floats = planes * dim, ahead = RowsAhead(floats);
  const auto address = [&](Location location, size_t plane) -> const float* {
    if (InDdr(location)) return ddr_.data(location - kDdrBase) + plane * dim;
    return with_cache && InCache(location) ? planes_.data[plane] + location * dim : nullptr;
  };
  ParallelFor(n, GrainOfRows(floats), [&](size_t begin, size_t end) {
    for (size_t i = begin; i < end; ++i) {
      for (size_t p = 0; p < planes; ++p) {
        const float* next = i + ahead < end ? address(locations[i + ahead], p) : nullptr;
        if (next != nullptr) PrefetchRow(next, dim);
        if (const float* row = address(locations[i], p)) {
          CopyRow(out + i * floats + p * dim, row, dim);
        } else {
          std::fill_n(out + i * floats + p * dim, dim, 0.0f);
        }
      }
    }
  });
  if (!ssd_) return;
  const SsdSubset subset(keys, locations, n);
  const std::vector<float> records =
      ReadFromSsd(subset.keys.data(), subset.locations.data(), subset.keys.size());
  for (size_t i = 0; i < subset.places.size(); ++i) {
    CopyRow(out + subset.places[i] * floats, &records[i * options_.record_floats()], floats);
  }
}

void RowStore::Read(const Key* keys, size_t n, float* values, bool* found) {
  RequirePlanes();
  ReadUncached(keys, n, values, found, nullptr);
}

void RowStore::ReadUncached(const Key* keys, size_t n, float* values, bool* found,
                            int32_t* cached_rows) {
  std::vector<Location> locations(n);
  index_.Find(keys, n, locations.data());
  Hide(keys, n, locations.data());
  CopyOut(keys, locations.data(), n, 1, cached_rows == nullptr, values);
  for (size_t i = 0; i < n; ++i) {
    found[i] = locations[i] != kNowhere;
    if (cached_rows == nullptr) continue;
    cached_rows[i] = InCache(locations[i]) ? static_cast<int32_t>(locations[i]) : kNoRow;
  }
}

void RowStore::ScanRecords(Selection selection, const RecordSink& sink) {
  RequirePlanes();
  const size_t floats = options_.record_floats();
  const size_t batch = 1 + kScanBufferBytes / (floats * sizeof(float));
  std::vector<Key> keys;
  std::vector<Location> locations;
  std::vector<float> records(std::min(batch, size()) * floats);
  const auto flush = [&] {
    CopyOut(keys.data(), locations.data(), keys.size(), options_.planes(), true, records.data());
    sink(keys.data(), records.data(), keys.size());
    keys.clear();
    locations.clear();
  };
  index_.ForEach([&](Key key, Location location, bool changed) {
    if (selection == Selection::kAll ? OnSsd(location) : !changed) return;
    keys.push_back(key);
    locations.push_back(location);
    if (keys.size() == batch) flush();
  });
  if (!keys.empty()) flush();
  if (ssd_ && selection == Selection::kAll) ssd_->Scan(sink);
}

void RowStore::ScanHistory(Selection selection, const HistorySink& sink) {
  if (ledger_) ledger_->Scan(selection, sink);
}

void RowStore::MarkSaved() {
  if (options_.max_increments == 0) return;
  index_.ClearMarks();
  if (ledger_) ledger_->ClearMarks();
  removed_ = std::vector<Key>();
}

void RowStore::MarkChanged(const Key* keys, size_t n) {
  std::vector<Location> locations(n);
  index_.FindAndMark(keys, n, locations.data());
}

size_t RowStore::Load(const Key* keys, const float* records, size_t n) {
  constexpr size_t kAhead = 16;
  const size_t floats = options_.record_floats(), before = size();
  Settle();
  std::vector<uint32_t> record;
  for (size_t i = 0; i < n; ++i) {
    if (i + kAhead < n) index_.Prefetch(keys[i + kAhead]);
    if (keys[i] == kNoKey || index_.Find(keys[i]) != kNowhere) continue;
    CheckRoomFor(1);
    CheckRam(1);
    if (ledger_) ledger_->PutIfAbsent(keys[i]);
    // A scan gives the rows that were in RAM first, so these are the ones that stay there.
    if (ssd_ && ssd_->DdrIsFull()) {
      ssd_->Insert(keys[i], records + i * floats);
      continue;
    }
    record.clear();
    ddr_.Allocate(1, &record);
    try {
      index_.Insert(keys[i], kDdrBase + record[0]);
    } catch (...) {
      ddr_.Free(record[0]);
      throw;
    }
    ddr_.SetKey(record[0], keys[i]);
    CopyRow(ddr_.data(record[0]), records + i * floats, floats);
  }
  return size() - before;
}

void RowStore::LoadHistory(const KeyHistory* entries, size_t n, int64_t clock) {
  if (!ledger_) return;
  CheckRam(0);
  ledger_->clock().Restore(clock);
  for (size_t i = 0; i < n; ++i) {
    if (entries[i].key != kNoKey) ledger_->Put(entries[i]);
  }
}

void RowStore::FinishLoad(const std::vector<TableState>& states) {
  if (!ledger_) return;
  TableState merged;
  for (const TableState& state : states) merged.insert(state.begin(), state.end());
  admission_.Load(merged);
  ledger_->clock().Load(merged);
  schedule_ = EvictionSchedule::Of(states);
  if (!options_.rec_sdk_admission || admission_.threshold() <= 0) return;
  // A row that comes with no count was admitted all the same.
  index_.ForEach([&](Key key, Location, bool) {
    if (ledger_->CountOf(key) == 0) ledger_->SetCount(key, admission_.threshold());
  });
  FindHidden();
}

TableState RowStore::state() const {
  TableState state;
  if (!ledger_) return state;
  admission_.AddTo(&state);
  ledger_->clock().AddTo(&state);
  schedule_.AddTo(&state);
  return state;
}

}  // namespace mxrec
