#pragma once

#include "engine/checkpoint/manifest.h"
#include "engine/checkpoint/rec_sdk/files.h"
#include "engine/checkpoint/rec_sdk/history.h"
#include "engine/checkpoint/rec_sdk/ssd_rows.h"

namespace mxrec::checkpoint::rec_sdk {

// What the caller knows of a table beyond its folder.
struct Hints {
  std::vector<std::string> ssd_directories;  // Searched before the usual places.
  std::vector<std::string> slots;            // In the order of a record.
  std::set<std::string> row_wise_slots{};
  int dim = 0;  // For a table whose files do not tell.
};

// All the files of one table. Opening it checks that they are there, and fit together.
struct SavedTable {
  SavedTable(const std::string& folder, const std::string& name, const Hints& hints);

  std::string folder;
  Manifest schema;            // It has no shard.
  std::vector<Part> parts;    // A key's record is in the first that has the key.
  uint64_t keys_in_base = 0;  // Those on SSD aside.
  bool may_have_ssd = true;   // False for an export of ours, which has every row.
  std::optional<SsdFolders> ssd;
  std::vector<std::string> folders_with_history;  // Newest first.
  std::optional<Thresholds> thresholds;
  std::vector<std::string> skipped;  // Paths of what is not read.
  std::string doubt;                 // About LazyAdam's steps.

  uint64_t Records() const;  // Those that a later save replaces too.
  TableState State() const;
};

// Stands for a manifest where Rec SDK has saved `table` at `prefix`. Empty where it has not.
std::string EntryOf(const std::string& prefix, const std::string& table);

}  // namespace mxrec::checkpoint::rec_sdk
