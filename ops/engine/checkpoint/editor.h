#pragma once

#include <functional>
#include <map>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "engine/checkpoint/conversion.h"
#include "engine/table/key_index.h"

namespace mxrec::checkpoint {

// What to change in a saved table. No key is kNoKey, or is listed twice.
struct TableEdit {
  std::vector<Key> removed;
  std::vector<Key> assigned;
  Strings strings;              // One for each assigned key, which is empty if it is not known.
  const float* rows = nullptr;  // Not owned. One of `row_dim` values for each assigned key.
  int row_dim = 0;
  std::optional<int> dim;
  float stddev = 0;                          // Of the weights in new columns.
  std::map<std::string, float> slot_values;  // In new columns and new keys. Other slots get 0.
  std::optional<int64_t> clock;
  int64_t least_count = 0;  // Where a lower count hides a row, the assigned keys' are raised to it.
  std::optional<DType> dtype{};
};

struct EditedTable {
  std::string manifest;  // The very text that was given, if nothing has changed.
  uint64_t removed = 0;
  uint64_t replaced = 0;
  uint64_t added = 0;
  bool serves_other_rows = false;
};

// Makes one edit to a table in any number of checkpoints. It writes new files beside the old ones,
// and removes none, so a checkpoint changes only once it has the new manifest.
//
// Each file is edited by itself, and new keys go into one more increment. So a file that several
// checkpoints share is written once and stays shared, and one that the edit leaves alone stays.
// Beyond fixed buffers it keeps memory only for the edit's keys.
class TableEditor {
 public:
  using Progress = std::function<void(uint64_t)>;

  explicit TableEditor(TableEdit edit);

  // The counts that `progress` gets sum to twice the size of the table's files.
  EditedTable Apply(const Folder& folder, const std::string& manifest, const Progress& progress);
  // For each key to remove, whether any file so far has held a trace of it.
  std::vector<bool> Found() const;

 private:
  class Reshaper;

  // What one file says of the edit's keys, by their numbers, and what has become of it.
  struct Survey {
    std::vector<std::pair<Location, bool>> records;  // With whether it is to get another row.
    std::vector<Location> removals;
    bool changes = false;
    std::optional<std::pair<Folder, Segment>> copy;
  };

  bool IsRemoved(Location number) const { return number < edit_.removed.size(); }
  bool Reshapes(const Manifest& saved) const;
  const std::byte* RowOf(Location number) const;
  RowConverter AssignedRows(const Manifest& schema) const;
  std::string_view StringOf(Location number) const;
  bool EditRecords(const Manifest& saved, Block* block, Survey* survey);
  bool EditHistory(Block* block);
  bool EditRemovals(Block* block, Survey* survey);
  bool Edit(const Manifest& saved, Block* block, Survey* survey);
  Survey& SurveyOf(const Folder& folder, const Manifest& saved, const Segment& segment,
                   const Progress& progress);
  Segment Rewrite(const Folder& folder, const Manifest& saved, const Manifest& schema,
                  const Shard& shard, const Segment& segment, const Progress& progress);
  Segment WriteNewKeys(const Folder& folder, const Manifest& schema,
                       const std::vector<Location>& numbers) const;
  void EditShard(const Folder& folder, const Manifest& saved, const Manifest& schema, Shard* shard,
                 EditedTable* result, const Progress& progress);

  TableEdit edit_;
  KeyIndex numbers_;  // The removed keys come first, and then the assigned ones.
  std::vector<bool> found_;
  std::map<std::pair<uint64_t, uint32_t>, Survey> surveys_;  // By id and checksum.
};

}  // namespace mxrec::checkpoint
