#include "engine/checkpoint/rec_sdk/ssd_rows.h"

#include <unistd.h>

#include <algorithm>
#include <cstring>
#include <numeric>
#include <utility>

namespace mxrec::checkpoint::rec_sdk {
namespace {

constexpr std::string_view kRankFolder = "ssd_sparse_model_rank_";

}  // namespace

SsdFolders::SsdFolders(const std::vector<std::string>& directories, std::string table)
    : table_(std::move(table)) {
  bool was_saved = false;
  for (const std::string& directory : directories) {
    // One that cannot be listed holds nothing that Rec SDK could have read either.
    if (!IsDirectory(directory)) continue;
    if (!IsRemote(directory) && access(directory.c_str(), R_OK) != 0) continue;
    for (const std::string& name : Disk().List(directory)) {
      const std::optional<uint64_t> rank = NumberBetween(kRankFolder, name);
      const std::string folder = directory + "/" + name + "/" + table_;
      if (!rank || !IsDirectory(directory + "/" + name) || !IsDirectory(folder)) continue;
      by_rank_[*rank].push_back(folder);
      for (const std::string& file : Disk().List(folder)) {
        was_saved |=
            NumberBetween(".", file.substr(std::min(file.size(), file.rfind('.')))).has_value();
      }
    }
  }
  if (!was_saved) by_rank_.clear();
}

std::optional<std::string> SsdFolders::Find(uint64_t rank, const std::string& file_name) const {
  for (const std::string& folder : by_rank_.at(rank)) {
    if (Exists(folder + "/" + file_name)) return folder + "/" + file_name;
  }
  return std::nullopt;
}

void SsdFolders::RejectMissingRank(uint64_t rank) const {
  Fail(Code::kDataLoss, "Table '", table_, "' has rows on SSD in '", by_rank_.begin()->second[0],
       "', and those of rank ", rank, " are missing. Put ", kRankFolder, rank,
       " beside the other ranks' folders, from whichever host has it.");
}

std::vector<uint64_t> SsdFolders::FileIds(const std::string& path) const {
  const std::string bytes = ReadSmallFile(path);
  const auto length = static_cast<uint32_t>(table_.size());
  const std::string start = std::string(reinterpret_cast<const char*>(&length), 4) + table_;
  if (bytes.rfind(start, 0) != 0) Damaged(path, "does not start with the name '", table_, "'");
  std::vector<uint64_t> numbers((bytes.size() - start.size()) / 8);
  if (numbers.empty() || start.size() + numbers.size() * 8 != bytes.size()) {
    Damaged(path, "is cut short");
  }
  std::memcpy(numbers.data(), &bytes[start.size()], numbers.size() * 8);
  if (numbers[0] != numbers.size() - 1) {
    Damaged(path, "counts ", numbers[0], " files, and lists ", numbers.size() - 1);
  }
  return {numbers.begin() + 1, numbers.end()};
}

std::vector<Part> SsdFolders::PartsOf(const Save& save, size_t record_bytes) {
  const std::string step = std::to_string(save.step), list = table_ + ".meta." + step;
  std::vector<Part> parts;
  for (uint64_t rank = 0; rank < ranks(); ++rank) {
    if (by_rank_.count(rank) == 0) RejectMissingRank(rank);
    const std::optional<std::string> listed = Find(rank, list);
    if (!listed && save.step == 0) continue;  // Rec SDK opens a table's SSD in the first step.
    if (!listed) {
      Fail(Code::kDataLoss, "'", by_rank_[rank][0], "' has no ", list,
           ", so the rows that were on "
           "SSD when '",
           save.folder,
           "' was saved are missing. Bring back that step's files. If the "
           "folder belongs to another job, move it away.");
    }
    bool is_first = true;
    for (const uint64_t id : FileIds(*listed)) {
      const auto path_of = [&](const char* kind) {
        const std::string name = (save.is_delta ? "delta-" : "") + std::to_string(id) + kind + step;
        return Find(rank, name).value_or(by_rank_[rank][0] + "/" + name);
      };
      Part part{path_of(".meta."), 0, {path_of(".data.")}, true, 0, std::exchange(is_first, false)};
      const uint64_t key_bytes = SizeOf(part.keys), data_bytes = SizeOf(part.field_files[0]);
      if (key_bytes % sizeof(SsdEntry) != 0) Damaged(part.keys, "ends inside a key or its offset");
      if (data_bytes % SsdRecordBytes(record_bytes) != 0) {
        Damaged(part.field_files[0], "has ", data_bytes, " bytes, which are not whole records of ",
                record_bytes / sizeof(float), " floats: a row and the slots that '", save.folder,
                "' has");
      }
      part.count = key_bytes / sizeof(SsdEntry);
      part.stored = data_bytes / SsdRecordBytes(record_bytes);
      NoteKeys(part, rank);
      parts.push_back(std::move(part));
    }
  }
  return parts;
}

void SsdFolders::NoteKeys(const Part& part, uint64_t rank) {
  std::vector<SsdEntry> entries(std::min<uint64_t>(part.count, 4096));
  OpenFile(part.keys)->Read(0, entries.data(), entries.size() * sizeof(SsdEntry));
  for (const SsdEntry& entry : entries) {
    if (entry.key < static_cast<int64_t>(rank)) continue;
    common_divisor_ = std::gcd(common_divisor_, entry.key - rank);
    ++keys_noted_;
  }
}

uint64_t SsdFolders::ranks_implied() const {
  constexpr uint64_t kBeyondChance = 40, kMostRanks = 4096;
  const bool is_more = common_divisor_ > ranks() && common_divisor_ <= kMostRanks;
  return keys_noted_ >= kBeyondChance && is_more ? common_divisor_ : 0;
}

}  // namespace mxrec::checkpoint::rec_sdk
