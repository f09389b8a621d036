#pragma once

#include <cstddef>
#include <string>
#include <string_view>
#include <vector>

namespace mxrec {

// A list of byte strings, laid end to end.
struct Strings {
  std::string bytes;
  std::vector<size_t> ends;

  size_t size() const { return ends.size(); }
  size_t start(size_t i) const { return i == 0 ? 0 : ends[i - 1]; }
  std::string_view operator[](size_t i) const {
    return std::string_view(bytes).substr(start(i), ends[i] - start(i));
  }
  void Add(std::string_view text) { ends.push_back(bytes.append(text).size()); }
};

}  // namespace mxrec
