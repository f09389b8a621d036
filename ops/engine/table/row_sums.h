#pragma once

#include <cstddef>
#include <cstdint>
#include <unordered_map>
#include <vector>

namespace mxrec {

// Gradients summed by cache row, over the micro-batches of one update.
class RowSums {
 public:
  void Add(const int32_t* rows, const float* gradients, size_t n, size_t dim) {
    for (size_t i = 0; i < n; ++i) {
      const auto [entry, is_new] = index_of_row_.try_emplace(rows[i], rows_.size());
      if (is_new) {
        rows_.push_back(rows[i]);
        sums_.resize(rows_.size() * dim);
      }
      for (size_t c = 0; c < dim; ++c) sums_[entry->second * dim + c] += gradients[i * dim + c];
    }
    ++batches_;
  }

  // Forgets the row's sum, if it has one.
  void Drop(int32_t row, size_t dim) {
    const auto entry = index_of_row_.find(row);
    if (entry == index_of_row_.end()) return;
    const size_t index = entry->second, last = rows_.size() - 1;
    for (size_t c = 0; c < dim; ++c) sums_[index * dim + c] = sums_[last * dim + c];
    index_of_row_.at(rows_[index] = rows_[last]) = index;
    index_of_row_.erase(entry);
    rows_.pop_back();
    sums_.resize(last * dim);
  }

  int64_t batches() const { return batches_; }
  const std::vector<int32_t>& rows() const { return rows_; }
  const std::vector<float>& sums() const { return sums_; }

 private:
  std::unordered_map<int32_t, size_t> index_of_row_;
  std::vector<int32_t> rows_;
  std::vector<float> sums_;
  int64_t batches_ = 0;
};

}  // namespace mxrec
