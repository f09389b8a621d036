#pragma once

#include <cstdint>
#include <vector>

#include "engine/math/expand.h"

namespace mxrec {

// What one lookup adds to its group's gradient. `gradient` has a row for each key, or for each bag.
struct LookupGradient {
  Occurrences keys;
  const float* gradient;
};

// Sums gradients by unique key, in the order of the lookups and of their keys on any number of
// threads. The result names only the rows that some lookup reaches, and none that is negative.
class GradientSum {
 public:
  // `rows` [unique] says where each unique key's gradient goes. The arguments outlive the object.
  GradientSum(const int32_t* rows, size_t unique, const std::vector<LookupGradient>& lookups);

  size_t size() const { return size_; }
  // Fills `rows` [size] and `sums` [size, dim].
  void Write(size_t dim, int32_t* rows, float* sums) const;

 private:
  const int32_t* rows_;
  const std::vector<LookupGradient>& lookups_;
  size_t unique_;
  std::vector<int32_t> targets_;  // Each unique key's row in the result, or -1. Empty if its own.
  size_t size_ = 0;
};

}  // namespace mxrec
