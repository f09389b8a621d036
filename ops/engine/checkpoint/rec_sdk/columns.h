#pragma once

#include "engine/checkpoint/rec_sdk/files.h"

namespace mxrec::checkpoint::rec_sdk {

// What a table's folder in one save holds, but for its history. The files' sizes are checked.
struct Columns {
  std::string folder;
  int dim = 0;  // 0 if there is neither a row nor an attribute to tell it.
  uint64_t keys = 0;
  std::vector<std::string> slots;  // Their folders' names, sorted.
  std::vector<Part> parts;
  std::vector<std::string> skipped;  // What else is there.
};

// A folder is a slot if `slots` or one of Rec SDK's optimizers names it, or if it has the rows'
// shape.
Columns OpenColumns(const std::string& folder, const std::vector<std::string>& slots);

// A column's one file, or each rank's if they were never merged, in the order of a merge.
std::vector<std::string> SlicesIn(const std::string& column);

bool IsBuiltInSlot(const std::string& folder_name);

}  // namespace mxrec::checkpoint::rec_sdk
