#pragma once

#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "engine/checkpoint/lineage.h"
#include "engine/table/table.h"

namespace mxrec::checkpoint {

// What a table takes from a checkpoint. Graphs store the numbers.
enum class Contents {
  kEverything = 0,
  kAllButSeed = 1,
  kRowsAndHistory = 2,
};

// New contents for a table, read and checked while the table stays as it is. It takes the keys that
// its rank owns, from any number of shards. A table that is not saved comes back empty.
//
// A read-only table leaves its rows in their files, unless its cache could hold them all.
class StagedRestore {
 public:
  StagedRestore(std::shared_ptr<Table> table, const std::string& prefix, std::string_view manifest,
                Contents contents);

  // Puts them in the table. Call it once.
  void Install();

 private:
  void Read(const std::string& prefix, const Manifest& manifest, Contents contents);
  void ReadRecSdk(const std::string& prefix, const Manifest& entry, Contents contents);
  void ReadVariable(const std::string& prefix, const Manifest& entry, Contents contents);

  std::shared_ptr<Table> table_;  // First, because `rows_` refers to its config.
  std::unique_ptr<Rows> rows_;
  std::shared_ptr<Lineage> lineage_ = std::make_shared<Lineage>();
  std::vector<std::string> warnings_;
};

// The prefix, as it was given, that the table's contents came from. Empty if it was initialized.
std::string RestoredFrom(Table& table);

// Whether the checkpoint has this table. If not, and it is `required`, that is an error.
bool HasSaved(const std::string& prefix, const std::string& table, bool required);

}  // namespace mxrec::checkpoint
