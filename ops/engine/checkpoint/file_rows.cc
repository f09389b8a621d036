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
constexpr size_t kKeysWorthABlock = 32;

uint32_t ChecksumOf(const std::vector<std::byte>& records) {
  return Crc32c(records.data(), records.size());
}

uint32_t ChecksumOf(const Strings& strings) {
  const uint32_t of_ends = Crc32c(strings.ends.data(), strings.size() * sizeof(size_t));
  return Crc32c(strings.bytes.data(), strings.bytes.size(), of_ends);
}

[[noreturn]] void RejectLateDamage(const File& file) {
  Fail(Code::kDataLoss, "'", file.path(),
       "' has been damaged since it was restored. Restore from another checkpoint.");
}

}  // namespace

FileRows::FileRows(TableReader& reader, DType dtype, uint64_t seed, int64_t hidden_below)
    : has_strings_(reader.manifest().has_strings),
      converter_(reader.manifest().dim, reader.manifest().dtype, dtype,
                 TableIn(reader.manifest().name, reader.prefix())),
      record_bytes_(reader.manifest().record_bytes()),
      seed_(seed) {
  std::vector<Key> hidden;
  while (const Block* block = reader.Next()) {
    if (block->kind == BlockKind::kRecords) {
      converter_.Check(*block);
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
                      block.records_offset, reader.file(),
                      static_cast<uint32_t>(block.strings.bytes.size()),
                      has_strings_ ? ChecksumOf(block.strings) : 0});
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
  const size_t from = converter_.bytes_in(), to = converter_.bytes_out();
  if (converter_.is_identity()) return Copy(keys, n, to, weights, found);
  std::vector<std::byte> saved(n * from);
  Copy(keys, n, from, saved.data(), found);
  for (size_t i = 0; i < n; ++i) converter_.Apply(keys[i], &saved[i * from], weights + i * to);
}

void FileRows::ReadRecords(const Key* keys, size_t n, std::byte* records, bool* found) const {
  Copy(keys, n, record_bytes_, records, found);
}

Strings FileRows::ReadStrings(const Extent& extent) const {
  const uint64_t offset = extent.offset + uint64_t{extent.count} * record_bytes_;
  std::vector<uint32_t> ends(extent.count);
  const size_t end_bytes = ends.size() * sizeof(uint32_t);
  extent.file->Read(offset, ends.data(), end_bytes);
  Strings strings{std::string(extent.string_bytes, 0), {ends.begin(), ends.end()}};
  extent.file->Read(offset + end_bytes, strings.bytes.data(), extent.string_bytes);
  if (ChecksumOf(strings) != extent.strings_checksum) RejectLateDamage(*extent.file);
  return strings;
}

std::string FileRows::ReadString(const Extent& extent, size_t index) const {
  const uint64_t offset = extent.offset + uint64_t{extent.count} * record_bytes_;
  uint32_t bounds[2] = {};
  const size_t earlier = index != 0;
  extent.file->Read(offset + (index - earlier) * sizeof(uint32_t), bounds + 1 - earlier,
                    (1 + earlier) * sizeof(uint32_t));
  if (bounds[0] > bounds[1] || bounds[1] > extent.string_bytes) RejectLateDamage(*extent.file);
  std::string text(bounds[1] - bounds[0], 0);
  extent.file->Read(offset + extent.count * sizeof(uint32_t) + bounds[0], text.data(), text.size());
  return text;
}

// Keys that come from a scan lie together, and their block's strings are read and checked at once.
Strings FileRows::StringsOf(const Key* keys, size_t n) {
  if (!has_strings_) return Rows::StringsOf(keys, n);
  std::vector<Location> locations(n);
  index_.Find(keys, n, locations.data());
  Strings strings;
  for (size_t i = 0; i < n;) {
    if (locations[i] == kNowhere) {
      strings.Add({});
      ++i;
      continue;
    }
    const Extent& extent = extents_[ExtentOf(locations[i])];
    size_t end = i;
    while (end < n && locations[end] - extent.first < extent.count) ++end;
    if (end - i < std::min<size_t>(extent.live, kKeysWorthABlock)) {
      for (; i < end; ++i) strings.Add(ReadString(extent, locations[i] - extent.first));
    } else {
      const Strings all = ReadStrings(extent);
      for (; i < end; ++i) strings.Add(all[locations[i] - extent.first]);
    }
  }
  return strings;
}

void FileRows::ScanRecords(Selection selection, const RecordSink& sink) {
  if (selection == Selection::kChanged) return;
  std::vector<Key> keys;
  std::vector<Location> locations;
  std::vector<std::byte> records, rows;
  const size_t row_bytes = converter_.bytes_out();
  for (const Extent& extent : extents_) {
    keys.resize(extent.count);
    locations.resize(extent.count);
    records.resize(extent.count * record_bytes_);
    const size_t key_bytes = keys.size() * sizeof(Key);
    extent.file->Read(extent.offset - key_bytes, keys.data(), key_bytes);
    extent.file->Read(extent.offset, records.data(), records.size());
    if (ChecksumOf(records) != extent.checksum) RejectLateDamage(*extent.file);
    rows.resize(extent.count * row_bytes);
    index_.Find(keys.data(), keys.size(), locations.data());
    size_t kept = 0;
    for (size_t i = 0; i < keys.size(); ++i) {
      if (locations[i] != extent.first + i) continue;
      keys[kept] = keys[i];
      converter_.Apply(keys[i], &records[i * record_bytes_], &rows[kept++ * row_bytes]);
    }
    if (kept != extent.live) RejectLateDamage(*extent.file);
    if (kept != 0) sink(keys.data(), rows.data(), kept);
  }
}

}  // namespace mxrec::checkpoint
