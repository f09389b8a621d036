#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

namespace mxrec::checkpoint::rec_sdk {

struct IndexEntry {
  bool is_delta = false;
  uint64_t step = 0;
};

// The saves that a model_index.json lists, oldest first. Anything else is kDataLoss, and names
// `path`.
std::vector<IndexEntry> ParseModelIndex(std::string_view text, const std::string& path);

}  // namespace mxrec::checkpoint::rec_sdk
