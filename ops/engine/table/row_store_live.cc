// Assigning, removing and scanning, for live.h.

#include <algorithm>
#include <cstring>

#include "engine/math/vector.h"
#include "engine/table/row_store.h"
#include "engine/table/weight_scan.h"

namespace mxrec {
namespace {

size_t RecordsInPiece(const RecordLayout& layout) { return GrainOfBytes(layout.record_bytes()); }

}  // namespace

void RowStore::CheckAssign(const Key* keys, size_t n, bool cache_on_host) const {
  std::vector<Location> locations(n);
  index_.Find(keys, n, locations.data());
  size_t added = 0, cached = 0;
  for (size_t i = 0; i < n; ++i) {
    added += locations[i] == kNowhere && keys[i] != kNoKey;
    cached += InCache(locations[i]);
  }
  if (cached > 0) RequireBuffers();
  if (config_.evicts_when_full) {
    std::vector<Key> in_use = step_keys_;
    in_use.insert(in_use.end(), keys, keys + n);
    CheckedSpared(added, in_use);
  } else {
    CheckRoomFor(added);
  }
  const size_t more_ddr_records = added + (cache_on_host ? 0 : cached);
  if (more_ddr_records > 0) CheckRam(more_ddr_records);
}

std::vector<Key> RowStore::AddAbsent(const Key* keys, const std::byte* weights, size_t n) {
  const RecordLayout& layout = config_.layout;
  const size_t bytes = layout.weights().bytes(), record_bytes = layout.record_bytes();
  const size_t piece = RecordsInPiece(layout);
  std::vector<Location> locations(n);
  index_.Find(keys, n, locations.data());
  std::vector<Key> held(keys, keys + n), added;
  std::vector<std::byte> records(std::min(n, piece) * record_bytes);
  try {
    for (size_t begin = 0; begin < n; begin += piece) {
      const size_t before = added.size();
      for (size_t i = begin; i < std::min(n, begin + piece); ++i) {
        if (locations[i] != kNowhere || keys[i] == kNoKey) continue;
        std::byte* record = &records[(added.size() - before) * record_bytes];
        std::memcpy(record, layout.initial_record(), record_bytes);
        std::memcpy(record, weights + i * bytes, bytes);
        added.push_back(std::exchange(held[i], kNoKey));
      }
      Load(added.data() + before, records.data(), added.size() - before);
    }
  } catch (...) {
    for (const Key key : added) {
      if (const Location location = index_.Find(key); location != kNowhere) Remove(key, location);
      if (key_stats_ && key_stats_->CountOf(key) == 0) key_stats_->Erase(key);
    }
    throw;
  }
  counters_.assigned += added.size();
  return held;
}

void RowStore::Overwrite(const Key* keys, const std::byte* weights, size_t n, bool cache_on_host) {
  const RecordLayout& layout = config_.layout;
  const size_t bytes = layout.weights().bytes(), record_bytes = layout.record_bytes();
  const size_t piece = RecordsInPiece(layout);
  const auto must_move = [=](Location at) { return OnSsd(at) || (InCache(at) && !cache_on_host); };
  std::vector<Location> locations(std::min(n, piece)), sources;
  std::vector<Key> moved;
  std::vector<std::byte> records;
  std::vector<uint32_t> homes;
  for (size_t begin = 0; begin < n; begin += piece) {
    const size_t count = std::min(piece, n - begin);
    Settle();
    index_.FindAndSetDirty(keys + begin, count, locations.data());
    moved.clear(), sources.clear(), homes.clear();
    for (size_t i = 0; i < count; ++i) {
      if (!must_move(locations[i])) continue;
      moved.push_back(keys[begin + i]);
      sources.push_back(locations[i]);
    }
    records.resize(moved.size() * record_bytes);
    CopyOut(moved.data(), sources.data(), moved.size(), layout.size(), true, records.data());
    ddr_.Allocate(moved.size(), &homes);
    for (size_t i = 0, next = 0; i < count; ++i) {
      Location at = locations[i];
      if (at == kNowhere) continue;
      if (must_move(at)) {
        OnSsd(at) ? ssd_->Free(at) : cache_.Free(static_cast<int32_t>(at));
        CopyRow(ddr_.data(homes[next]), &records[next * record_bytes], record_bytes);
        ddr_.SetKey(homes[next], keys[begin + i]);
        at = kDdrBase + homes[next++];
        index_.Set(keys[begin + i], at);
      }
      std::byte* row = InDdr(at) ? ddr_.data(at - kDdrBase) : buffers_.fields[0] + at * bytes;
      CopyRow(row, weights + (begin + i) * bytes, bytes);
      ++counters_.assigned;
      is_touched_ = true;
    }
  }
}

void RowStore::Unhide(const Key* keys, size_t n) {
  if (!config_.rec_sdk_admission || admission_.threshold() <= 0) return;
  const int32_t once = 1;
  for (size_t i = 0; i < n; ++i) {
    const int64_t missing = admission_.threshold() - key_stats_->CountOf(keys[i]);
    if (missing > 0) key_stats_->Observe(keys + i, &once, 1, missing);
  }
}

size_t RowStore::Erase(const Key* keys, size_t n) {
  const size_t before = size();
  const auto counted = [this] { return key_stats_ ? key_stats_->size() : 0; };
  const bool lists = config_.max_increments > 0;
  if (lists && removed_.capacity() < removed_.size() + n) {
    removed_.reserve(std::max(removed_.size() + n, 2 * removed_.size()));
  }
  for (size_t i = 0; i < n; ++i) {
    const Location location = index_.Find(keys[i]);
    const size_t counted_before = counted();
    if (location != kNowhere) Remove(keys[i], location);
    if (key_stats_) key_stats_->Erase(keys[i]);
    if (lists && (location != kNowhere || counted() != counted_before)) removed_.push_back(keys[i]);
  }
  counters_.removed += before - size();
  return before - size();
}

void RowStore::ScanWeights(WeightScan& scan) {
  RequireBuffers();
  if (admission_.hides()) scan.Filter([this](Key key) { return Admits(key); });
  if (cache_.size() > 0) {
    // In the order of the rows, which memory gives much faster than that of the index.
    if (cache_.KeepKeys()) {
      index_.ForEach([this](Key key, Location at, bool) {
        if (InCache(at)) cache_.Assign(static_cast<int32_t>(at), key);
      });
    }
    scan.Array(buffers_.fields[0], cache_.end(), config_.layout.weights().bytes(),
               [this](size_t row) { return cache_.occupant(static_cast<int32_t>(row)); });
  }
  if (ddr_.size() > 0) {
    scan.Pieces(index_.segments(), [this](size_t segment, WeightScan::Block& block) {
      index_.ForEachIn(segment, [&](Key key, Location at, bool) {
        if (InDdr(at)) block.Add(key, ddr_.data(at - kDdrBase));
      });
    });
  }
  if (ssd_ && ssd_->size() > 0) ssd_->Scan(scan.OfRecords(config_.layout.record_bytes()));
}

}  // namespace mxrec
