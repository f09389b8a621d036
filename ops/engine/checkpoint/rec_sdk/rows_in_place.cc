#include "engine/checkpoint/rec_sdk/rows_in_place.h"

#include <algorithm>

#include "engine/checkpoint/file_rows.h"

namespace mxrec::checkpoint::rec_sdk {

RowsInPlace::RowsInPlace(Reader& reader, DType dtype, uint64_t seed, int64_t hidden_below)
    : converter_(reader.manifest().dim, DType::kFloat32, dtype,
                 TableIn(reader.manifest().name, reader.table().folder)),
      seed_(seed) {
  const uint64_t ssd_stride = SsdRecordBytes(reader.manifest().record_bytes());
  uint64_t records = 0;
  for (const Part& part : reader.table().parts) {
    extents_.push_back({records, part.field_files[0], part.is_on_ssd ? SsdRecordBytes(0) : 0,
                        part.is_on_ssd ? ssd_stride : converter_.bytes_in()});
    records += part.stored;
  }
  if (records >= kNowhere) {
    Fail(Code::kResourceExhausted, "At most ", kNowhere, " rows of '", reader.table().folder,
         "' can be read in place. Restore it for training, and save it.");
  }
  while (const Block* block = reader.Next()) {
    if (block->kind == BlockKind::kHistory) {
      for (const KeyHistory& entry : block->history) {
        if (IsHidden(entry, hidden_below) && index_.Find(entry.key) != kNowhere) {
          index_.Erase(entry.key);
        }
      }
      continue;
    }
    converter_.Check(*block);
    for (size_t i = 0; i < block->keys.size(); ++i) {
      const Key key = block->keys[i];
      if (key == kNoKey) continue;
      if (index_.Find(key) != kNowhere) reader.RejectRepeatedKey();
      index_.Insert(
          key, static_cast<Location>(extents_[reader.part()].first + reader.record_numbers()[i]));
    }
  }
}

void RowsInPlace::ReadRow(Location location, std::byte* row) {
  constexpr size_t kMostOpen = 16;
  const Extent& extent = *--std::partition_point(
      extents_.begin(), extents_.end(), [&](const Extent& e) { return e.first <= location; });
  if (open_.count(&extent) == 0) {
    // A remote file would have to be downloaded again.
    if (open_.size() >= kMostOpen && !IsRemote(open_.rbegin()->first->path)) {
      open_.erase(std::prev(open_.end()));
    }
    open_.emplace(&extent, OpenFile(extent.path, Caching::kRandom));
  }
  open_[&extent]->Read(extent.start + (location - extent.first) * extent.stride, row,
                       converter_.bytes_in());
}

void RowsInPlace::Read(const Key* keys, size_t n, std::byte* weights, bool* found) {
  std::vector<std::pair<Location, size_t>> wanted;
  for (size_t i = 0; i < n; ++i) {
    const Location location = index_.Find(keys[i]);
    found[i] = location != kNowhere;
    if (found[i]) wanted.emplace_back(location, i);
  }
  const size_t bytes = converter_.bytes_out();
  std::fill_n(weights, n * bytes, std::byte{0});
  std::sort(wanted.begin(), wanted.end());
  std::vector<std::byte> row(converter_.bytes_in());
  for (const auto& [location, i] : wanted) {
    ReadRow(location, row.data());
    converter_.Apply(keys[i], row.data(), weights + i * bytes);
  }
}

void RowsInPlace::ScanRecords(Selection selection, const RecordSink& sink) {
  if (selection == Selection::kChanged) return;
  const size_t batch = 1 + (4 << 20) / (sizeof(Key) + converter_.bytes_out());
  std::vector<Key> keys;
  std::vector<std::byte> rows(batch * converter_.bytes_out());
  const auto found = std::make_unique<bool[]>(batch);
  const auto flush = [&] {
    Read(keys.data(), keys.size(), rows.data(), found.get());
    sink(keys.data(), rows.data(), keys.size());
    keys.clear();
  };
  index_.ForEach([&](Key key, Location, bool) {
    keys.push_back(key);
    if (keys.size() == batch) flush();
  });
  if (!keys.empty()) flush();
}

}  // namespace mxrec::checkpoint::rec_sdk
