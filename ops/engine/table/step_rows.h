#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

namespace mxrec {

// Counts the distinct cache rows that a step uses. Not thread-safe.
class StepRows {
 public:
  void Clear() {
    for (size_t i = 0; i < marked_; ++i) is_marked_[rows_[i]] = false;
    rows_.clear();
    marked_ = 0;
  }

  // Gives the count so far. `distinct` of `rows` are not negative, and the others are skipped.
  size_t Add(const int32_t* rows, size_t n, size_t distinct) {
    const bool is_first = rows_.empty();
    rows_.insert(rows_.end(), rows, rows + n);
    if (is_first) return distinct;  // Most steps have one call, which then costs only that copy.
    DropRepeats();
    return rows_.size();
  }

  // `rows` are distinct, and none has been added in this step.
  void Extend(const std::vector<int32_t>& rows) {
    rows_.insert(rows_.end(), rows.begin(), rows.end());
  }

 private:
  void DropRepeats() {
    for (size_t i = marked_; i < rows_.size(); ++i) {
      if (rows_[i] < 0) continue;
      const auto row = static_cast<size_t>(rows_[i]);
      if (row >= is_marked_.size()) is_marked_.resize(row + 1);
      if (is_marked_[row]) continue;
      is_marked_[row] = true;
      rows_[marked_++] = rows_[i];
    }
    rows_.resize(marked_);
  }

  std::vector<int32_t> rows_;
  size_t marked_ = 0;  // How many of `rows_`, from the first.
  std::vector<bool> is_marked_;
};

}  // namespace mxrec
