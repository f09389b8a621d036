#include "engine/checkpoint/file_rows.h"

#include <algorithm>
#include <cstring>

#include "engine/base/crc32c.h"
#include "engine/base/error.h"
#include "engine/base/parallel.h"

namespace mxrec::checkpoint {
namespace {

constexpr size_t kReadsPerTask = 128;
constexpr size_t kKeysAhead = 16;

uint32_t ChecksumOf(const std::vector<std::byte>& records) {
  return Crc32c(records.data(), records.size());
}

}  // namespace

FileRows::FileRows(TableReader& reader, uint64_t seed, int64_t hidden_below)
    : weight_bytes_(reader.manifest().field_bytes()),
      record_bytes_(reader.manifest().record_bytes()),
      seed_(seed) {
  std::vector<Key> hidden;
  while (const Block* block = reader.Next()) {
    if (block->kind == BlockKind::kRecords) {
      Index(reader, *block);
      continue;
    }
    for (const KeyHistory& entry : block->history) {
      if (IsHidden(entry, hidden_below)) hidden.push_back(entry.key);
    }
  }
  for (const Key key : hidden) {
    const Location location = index_.Find(key);
    if (location == kNowhere) continue;
    --extents_[ExtentOf(location)].live;
    index_.Erase(key);
  }
}

size_t FileRows::ExtentOf(Location location) const {
  const auto is_before = [&](const Extent& extent) { return extent.first <= location; };
  return std::partition_point(extents_.begin(), extents_.end(), is_before) - extents_.begin() - 1;
}

void FileRows::Index(const TableReader& reader, const Block& block) {
  const std::vector<Key>& keys = block.keys;
  const uint64_t first = extents_.empty() ? 0 : extents_.back().first + extents_.back().count;
  if (first + keys.size() >= kNowhere) {
    Fail(Code::kResourceExhausted, "One rank can read at most ", kNowhere, " rows of table '",
         reader.manifest().name, "' in place. Use more ranks.");
  }
  const size_t before = size();
  for (size_t i = 0; i < keys.size(); ++i) {
    if (i + kKeysAhead < keys.size()) index_.Prefetch(keys[i + kKeysAhead]);
    if (keys[i] == kNoKey) continue;
    if (index_.Find(keys[i]) != kNowhere) reader.RejectRepeatedKey();
    index_.Insert(keys[i], static_cast<Location>(first + i));
  }
  if (size() == before) return;
  extents_.push_back({static_cast<Location>(first), static_cast<uint32_t>(keys.size()),
                      static_cast<uint32_t>(size() - before), ChecksumOf(block.records),
                      block.records_offset, reader.file()});
}

void FileRows::Copy(const Key* keys, size_t n, size_t bytes, std::byte* out, bool* found) const {
  std::vector<Location> locations(n);
  index_.Find(keys, n, locations.data());
  const auto copy = [&](size_t i) {
    found[i] = locations[i] != kNowhere;
    if (!found[i]) return void(std::memset(out + i * bytes, 0, bytes));
    const Extent& extent = extents_[ExtentOf(locations[i])];
    const uint64_t skipped = uint64_t{locations[i] - extent.first} * record_bytes_;
    extent.file->Read(extent.offset + skipped, out + i * bytes, bytes);
  };
  std::vector<std::function<void()>> tasks;
  for (size_t begin = 0; begin < n; begin += kReadsPerTask) {
    tasks.emplace_back([&, begin] {
      for (size_t i = begin; i < std::min(n, begin + kReadsPerTask); ++i) copy(i);
    });
  }
  RunAll(tasks);
}

void FileRows::Read(const Key* keys, size_t n, std::byte* weights, bool* found) {
  Copy(keys, n, weight_bytes_, weights, found);
}

void FileRows::ReadRecords(const Key* keys, size_t n, std::byte* records, bool* found) const {
  Copy(keys, n, record_bytes_, records, found);
}

void FileRows::ScanRecords(Selection selection, const RecordSink& sink) {
  if (selection == Selection::kChanged) return;
  std::vector<Key> keys;
  std::vector<Location> locations;
  std::vector<std::byte> records;
  for (const Extent& extent : extents_) {
    keys.resize(extent.count);
    locations.resize(extent.count);
    records.resize(extent.count * record_bytes_);
    const size_t key_bytes = keys.size() * sizeof(Key);
    extent.file->Read(extent.offset - key_bytes, keys.data(), key_bytes);
    extent.file->Read(extent.offset, records.data(), records.size());
    const bool is_whole = ChecksumOf(records) == extent.checksum;
    index_.Find(keys.data(), keys.size(), locations.data());
    size_t kept = 0;
    for (size_t i = 0; i < keys.size(); ++i) {
      if (locations[i] != extent.first + i) continue;
      keys[kept] = keys[i];
      std::memmove(&records[kept++ * weight_bytes_], &records[i * record_bytes_], weight_bytes_);
    }
    if (!is_whole || kept != extent.live) {
      Fail(Code::kDataLoss, "'", extent.file->path(),
           "' has been damaged since it was restored. Restore from another checkpoint.");
    }
    if (kept != 0) sink(keys.data(), records.data(), kept);
  }
}

}  // namespace mxrec::checkpoint
