#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

namespace mxrec::checkpoint::rec_sdk {

// A folder of tables.
struct Save {
  std::string folder;
  std::string prefix;  // Of its TensorFlow checkpoint. Empty if the folder's name does not tell.
  uint64_t step = 0;
  bool is_delta = false;
};

// The folder in which Rec SDK has left the tables of the TensorFlow checkpoint `prefix`, if any.
std::optional<std::string> FolderOf(const std::string& prefix);

// `folder`, and if it is a delta, those that it lies on, down to their base.
std::vector<Save> SavesUnder(const std::string& folder);

bool HoldsTable(const std::string& folder, const std::string& table);
// The tables of `folder`, and of the saves that it lies on, sorted.
std::vector<std::string> TablesUnder(const std::string& folder);

}  // namespace mxrec::checkpoint::rec_sdk
