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
      indices.push_back(i);
      keys.push_back(all_keys[i]);
      locations.push_back(all_locations[i]);
    }
  }

  std::vector<size_t> indices;
  std::vector<Key> keys;
  std::vector<Location> locations;
};

}  // namespace

void RowStore::RequireBuffers() const {
  if (cache_.size() == 0 || buffers_.fields.size() == config_.layout.size()) return;
  Fail(Code::kFailedPrecondition, "The cached rows of table '", config_.name,
       "' are on a device, and were read with no copy on the host.");
}

std::vector<std::byte> RowStore::ReadFromSsd(const Key* keys, const Location* locations, size_t n) {
  std::vector<std::byte> records(n * config_.layout.record_bytes());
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

// Fills `out` with the first `fields` of each record. Those that are nowhere give zeros, and so do
// cached ones unless `with_cache`.
void RowStore::CopyOut(const Key* keys, const Location* locations, size_t n, size_t fields,
                       bool with_cache, std::byte* out) {
  const RecordLayout& layout = config_.layout;
  const size_t stride = layout[fields - 1].offset + layout[fields - 1].bytes();
  const size_t ahead = RowsAhead<std::byte>(stride);
  ParallelFor(n, GrainOfBytes(stride), [&](size_t begin, size_t end) {
    for (size_t i = begin; i < end; ++i) {
      for (size_t f = 0; f < fields; ++f) {
        const size_t offset = layout[f].offset, bytes = layout[f].bytes();
        const auto address = [&](Location location) -> const std::byte* {
          if (InDdr(location)) return ddr_.data(location - kDdrBase) + offset;
          return with_cache && InCache(location) ? buffers_.fields[f] + location * bytes : nullptr;
        };
        const std::byte* next = i + ahead < end ? address(locations[i + ahead]) : nullptr;
        if (next != nullptr) PrefetchRow(next, bytes);
        if (const std::byte* field = address(locations[i])) {
          CopyRow(out + i * stride + offset, field, bytes);
        } else {
          std::memset(out + i * stride + offset, 0, bytes);
        }
      }
    }
  });
  if (!ssd_) return;
  const SsdSubset subset(keys, locations, n);
  const std::vector<std::byte> records =
      ReadFromSsd(subset.keys.data(), subset.locations.data(), subset.keys.size());
  for (size_t i = 0; i < subset.indices.size(); ++i) {
    CopyRow(out + subset.indices[i] * stride, &records[i * layout.record_bytes()], stride);
  }
}

void RowStore::Read(const Key* keys, size_t n, std::byte* weights, bool* found) {
  RequireBuffers();
  ReadUncached(keys, n, weights, found, nullptr);
}

void RowStore::ReadUncached(const Key* keys, size_t n, std::byte* weights, bool* found,
                            int32_t* cached_rows) {
  std::vector<Location> locations(n);
  index_.Find(keys, n, locations.data());
  Hide(keys, n, locations.data());
  CopyOut(keys, locations.data(), n, 1, cached_rows == nullptr, weights);
  for (size_t i = 0; i < n; ++i) {
    found[i] = locations[i] != kNowhere;
    if (cached_rows == nullptr) continue;
    cached_rows[i] = InCache(locations[i]) ? static_cast<int32_t>(locations[i]) : kNoRow;
  }
}

std::vector<uint32_t> RowStore::PlacesOfHeld(const Key* keys, size_t n) const {
  std::vector<Location> locations(n);
  index_.Find(keys, n, locations.data());
  Hide(keys, n, locations.data());
  std::vector<uint32_t> places;
  for (size_t i = 0; i < n; ++i) {
    if (locations[i] != kNowhere) places.push_back(static_cast<uint32_t>(i));
  }
  return places;
}

void RowStore::ScanRecords(Selection selection, const RecordSink& sink) {
  RequireBuffers();
  const size_t bytes = config_.layout.record_bytes();
  const size_t batch = 1 + kScanBufferBytes / bytes;
  std::vector<Key> keys;
  std::vector<Location> locations;
  std::vector<std::byte> records(std::min(batch, size()) * bytes);
  const auto flush = [&] {
    CopyOut(keys.data(), locations.data(), keys.size(), config_.layout.size(), true,
            records.data());
    sink(keys.data(), records.data(), keys.size());
    keys.clear();
    locations.clear();
  };
  index_.ForEach([&](Key key, Location location, bool is_dirty) {
    if (selection == Selection::kAll ? OnSsd(location) : !is_dirty) return;
    keys.push_back(key);
    locations.push_back(location);
    if (keys.size() == batch) flush();
  });
  if (!keys.empty()) flush();
  if (ssd_ && selection == Selection::kAll) ssd_->Scan(sink);
}

void RowStore::ScanHistory(Selection selection, const HistorySink& sink) {
  if (key_stats_) key_stats_->Scan(selection, sink);
}

void RowStore::MarkSaved() {
  is_touched_ = false;
  if (config_.max_increments == 0) return;
  index_.ClearDirtyBits();
  if (key_stats_) key_stats_->ClearDirtyBits();
  removed_ = std::vector<Key>();
}

void RowStore::SetDirty(const Key* keys, size_t n) {
  is_touched_ = true;
  std::vector<Location> locations(n);
  index_.FindAndSetDirty(keys, n, locations.data());
}

size_t RowStore::Load(const Key* keys, const std::byte* records, size_t n) {
  is_touched_ = true;
  constexpr size_t kAhead = 16;
  const size_t bytes = config_.layout.record_bytes(), before = size();
  Settle();
  std::vector<uint32_t> record;
  for (size_t i = 0; i < n; ++i) {
    if (i + kAhead < n) index_.Prefetch(keys[i + kAhead]);
    if (keys[i] == kNoKey || index_.Find(keys[i]) != kNowhere) continue;
    if (!config_.evicts_when_full) CheckRoomFor(1);
    CheckRam(1);
    if (key_stats_) key_stats_->PutIfAbsent(keys[i]);
    // A scan gives the rows that were in RAM first, so these are the ones that stay there.
    if (ssd_ && ssd_->DdrIsFull()) {
      ssd_->Insert(keys[i], records + i * bytes);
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
    CopyRow(ddr_.data(record[0]), records + i * bytes, bytes);
  }
  return size() - before;
}

void RowStore::LoadHistory(const KeyHistory* entries, size_t n, int64_t clock) {
  if (!key_stats_) return;
  CheckRam(0);
  key_stats_->clock().Restore(clock);
  for (size_t i = 0; i < n; ++i) {
    if (entries[i].key != kNoKey) key_stats_->Put(entries[i]);
  }
}

void RowStore::FinishLoad(const std::vector<TableState>& states) {
  for (const TableState& state : states)
    updates_ = std::max(updates_, ValueIn(state, "updates", 0));
  if (!key_stats_) return;
  TableState merged;
  for (const TableState& state : states) merged.insert(state.begin(), state.end());
  admission_.Load(merged);
  key_stats_->clock().Load(merged);
  schedule_ = EvictionSchedule::Of(states);
  if (!config_.rec_sdk_admission || admission_.threshold() <= 0) return;
  // A row that comes with no count was admitted all the same.
  index_.ForEach([&](Key key, Location, bool) {
    if (key_stats_->CountOf(key) == 0) key_stats_->SetCount(key, admission_.threshold());
  });
  FindHidden();
}

TableState RowStore::state() const {
  TableState state;
  if (config_.value_dtype() != DType::kFloat32) state["updates"] = updates_;
  if (!key_stats_) return state;
  admission_.AddTo(&state);
  key_stats_->clock().AddTo(&state);
  schedule_.AddTo(&state);
  if (config_.clock_counts_steps()) state["clock_counts_steps"] = 1;
  return state;
}

}  // namespace mxrec
