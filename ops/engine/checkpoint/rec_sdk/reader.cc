#include "engine/checkpoint/rec_sdk/reader.h"

#include <algorithm>
#include <cstring>

namespace mxrec::checkpoint::rec_sdk {
namespace {

constexpr size_t kBytesInBlock = 1 << 20;

}  // namespace

Reader::Reader(SavedTable table, Partition partition, bool with_history)
    : table_(std::move(table)), partition_(partition) {
  for (const Part& part : table_.parts) {
    groups_.push_back(groups_.empty() ? 0 : groups_.back() + part.is_copy);
  }
  if (!with_history) return;
  for (const std::string& folder : table_.folders_with_history) {
    for (HistoryPart& part : FindHistory(folder)) histories_.push_back(std::move(part));
  }
}

int64_t Reader::clock() const {
  int64_t clock = kNoTime;
  for (const HistoryPart& part : histories_) {
    if (part.clock != 0) clock = std::max(clock, part.clock);
  }
  return clock;
}

const Block* Reader::Next() {
  const Block* block = NextRecords();
  return block != nullptr ? block : NextHistory();
}

const Block* Reader::NextRecords() {
  while (part_ < table_.parts.size() && done_ == table_.parts[part_].count) {
    done_ = 0;
    if (++part_ == table_.parts.size()) seen_ = KeyIndex();
  }
  if (part_ == table_.parts.size()) return nullptr;
  const Part& part = table_.parts[part_];
  const size_t bytes = manifest().record_bytes();
  const size_t n = std::min<uint64_t>(part.count - done_, 1 + kBytesInBlock / (16 + bytes));
  block_.kind = BlockKind::kRecords;
  block_.keys.resize(n);
  block_.records.resize(n * bytes);
  record_numbers_.resize(n);
  part.is_on_ssd ? ReadSsd(part, n) : ReadColumns(part, n);
  done_ += n;
  Filter();
  return &block_;
}

void Reader::ReadColumns(const Part& part, size_t n) {
  const RecordLayout layout = manifest().Layout();
  OpenFile(part.keys)->Read(done_ * sizeof(Key), block_.keys.data(), n * sizeof(Key));
  std::vector<std::byte> field;
  for (size_t f = 0; f < part.field_files.size(); ++f) {
    const size_t bytes = layout[f].bytes();
    field.resize(n * bytes);
    OpenFile(part.field_files[f])->Read(done_ * bytes, field.data(), field.size());
    for (size_t i = 0; i < n; ++i) {
      std::copy_n(&field[i * bytes], bytes,
                  &block_.records[i * layout.record_bytes() + layout[f].offset]);
    }
  }
  const uint64_t ranks = table_.ssd ? table_.ssd->ranks_implied() : 0;
  for (size_t i = 0; i < n; ++i) {
    record_numbers_[i] = done_ + i;
    if (ranks != 0 && block_.keys[i] >= 0 && block_.keys[i] % ranks >= table_.ssd->ranks()) {
      table_.ssd->RejectMissingRank(table_.ssd->ranks());
    }
  }
}

void Reader::ReadSsd(const Part& part, size_t n) {
  const size_t record_bytes = manifest().record_bytes(), floats = record_bytes / sizeof(float);
  const size_t bytes = SsdRecordBytes(record_bytes);
  std::vector<SsdEntry> entries(n);
  OpenFile(part.keys)->Read(done_ * sizeof(SsdEntry), entries.data(), n * sizeof(SsdEntry));
  std::sort(entries.begin(), entries.end(), [](auto a, auto b) { return a.offset < b.offset; });
  const std::unique_ptr<File> data = OpenFile(part.field_files[0]);
  std::vector<char> record(bytes);
  for (size_t i = 0; i < n; ++i) {
    const auto [key, offset] = std::pair<Key, uint64_t>(+entries[i].key, +entries[i].offset);
    block_.keys[i] = key;
    record_numbers_[i] = offset / bytes;
    if (offset % bytes != 0 || record_numbers_[i] >= part.stored ||
        (i > 0 && record_numbers_[i] == record_numbers_[i - 1])) {
      Damaged(part.field_files[0], "has no record of key ", key, " at ", offset, ", where '",
              part.keys, "' puts it");
    }
    if (!partition_.Owns(key)) continue;
    data->Read(offset, record.data(), bytes);
    uint64_t stated;
    std::memcpy(&stated, record.data(), sizeof(stated));
    if (stated != floats) {
      Damaged(part.field_files[0], "gives key ", key, " ", stated,
              " floats, and a row with the slots of '", table_.folder, "' has ", floats);
    }
    std::memcpy(&block_.records[i * record_bytes], &record[sizeof(stated)], record_bytes);
  }
}

void Reader::Filter() {
  const Location group = groups_[part_];
  for (Key& key : block_.keys) {
    if (key == kNoKey) Damaged(table_.parts[part_].keys, "holds key -1, which means no key");
    const Location found = seen_.Find(key);
    if (found == group) RejectRepeatedKey();
    if (found != kNowhere) seen_.Set(key, group);
    if (found != kNowhere || !partition_.Owns(key)) {
      key = kNoKey;
    } else if (group != groups_.back()) {
      seen_.Insert(key, group);
    }
  }
}

const Block* Reader::NextHistory() {
  while (history_ < histories_.size() && done_ == histories_[history_].count) ++history_, done_ = 0;
  if (history_ == histories_.size()) return nullptr;
  const HistoryPart& part = histories_[history_];
  block_.kind = BlockKind::kHistory;
  block_.history.resize(std::min<uint64_t>(part.count - done_, kBytesInBlock / sizeof(KeyHistory)));
  ReadHistory(part, done_, block_.history.size(), block_.history.data());
  done_ += block_.history.size();
  for (KeyHistory& entry : block_.history) {
    if (entry.key == kNoKey || !partition_.Owns(entry.key) || seen_.Find(entry.key) != kNowhere) {
      entry.key = kNoKey;
    } else if (history_ + 1 < histories_.size()) {
      seen_.Insert(entry.key, 0);
    }
  }
  return &block_;
}

void Reader::RejectRepeatedKey() const {
  Damaged(table_.parts[part_].keys, "holds a key that the table already has");
}

}  // namespace mxrec::checkpoint::rec_sdk
