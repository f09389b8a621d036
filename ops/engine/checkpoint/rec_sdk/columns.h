#pragma once

#include <set>

#include "engine/checkpoint/rec_sdk/files.h"

namespace mxrec::checkpoint::rec_sdk {

// What a table's folder in one save holds, but for its history. The files' sizes are checked.
struct Columns {
  std::string folder;
  int dim = 0;  // 0 if there is neither a row nor an attribute to tell it.
  uint64_t keys = 0;
  std::vector<std::string> slots;  // Their folders' names, sorted.
  std::set<std::string> row_wise_slots;
  std::vector<Part> parts;
  std::vector<std::string> skipped;  // What else is there.
};

// A folder is a slot if `slots` or one of Rec SDK's optimizers names it, or if it has the rows'
// shape. One that the caller names may have one value a key, as our exports give a row-wise slot.
Columns OpenColumns(const std::string& folder, const std::vector<std::string>& slots,
                    const std::set<std::string>& row_wise_slots);

// A column's one file, or each rank's if they were never merged, in the order of a merge.
std::vector<std::string> SlicesIn(const std::string& column);

bool IsBuiltInSlot(const std::string& folder_name);

}  // namespace mxrec::checkpoint::rec_sdk
