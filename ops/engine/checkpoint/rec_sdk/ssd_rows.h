#pragma once

#include <map>

#include "engine/checkpoint/rec_sdk/files.h"
#include "engine/checkpoint/rec_sdk/saves.h"

namespace mxrec::checkpoint::rec_sdk {

#pragma pack(push, 1)
struct SsdEntry {
  int64_t key;
  uint32_t offset;
};
#pragma pack(pop)

// A record on SSD is its number of floats, and then those.
inline uint64_t SsdRecordBytes(size_t record_bytes) { return sizeof(uint64_t) + record_bytes; }

// The folders in which the ranks kept one table's rows on SSD.
class SsdFolders {
 public:
  SsdFolders(const std::vector<std::string>& directories, std::string table);

  // Whether there are any that the table was ever saved in.
  bool empty() const { return by_rank_.empty(); }
  uint64_t ranks() const { return empty() ? 0 : by_rank_.rbegin()->first + 1; }

  // Every rank's rows of this save. Any that are missing are an error.
  std::vector<Part> PartsOf(const Save& save, size_t record_bytes);

  // Once PartsOf has seen the keys: the number of ranks that they were divided among, if that is
  // more than were found; or else 0. Rank `key % ranks` owns a key.
  uint64_t ranks_implied() const;
  [[noreturn]] void RejectMissingRank(uint64_t rank) const;

 private:
  std::optional<std::string> Find(uint64_t rank, const std::string& file_name) const;
  std::vector<uint64_t> FileIds(const std::string& path) const;
  void NoteKeys(const Part& part, uint64_t rank);

  std::string table_;
  std::map<uint64_t, std::vector<std::string>> by_rank_;
  uint64_t keys_noted_ = 0;
  uint64_t common_divisor_ = 0;  // Of each key's distance from its rank.
};

}  // namespace mxrec::checkpoint::rec_sdk
