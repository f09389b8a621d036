#pragma once

#include <cstdint>
#include <vector>

#include "engine/math/gradient_sum.h"
#include "engine/math/segments.h"

namespace mxrec {

// GradientSum's rows and sums, bit for bit, with the adding left to whoever takes them. An update
// then never writes the sums to memory, which for wide rows saves more than the sort costs.
class GradientSort {
 public:
  GradientSort(const int32_t* rows, size_t unique, const std::vector<LookupGradient>& lookups);

  size_t size() const { return size_; }
  // Fills `rows` [size], and gives a segment for each. The result needs only the gradients to live.
  Segments Arrange(size_t dim, int32_t* rows) const;

 private:
  template <typename Visit>
  void ForEachBlock(uint32_t* counts, const Visit& visit) const;

  const int32_t* rows_;
  const std::vector<LookupGradient>& lookups_;
  size_t unique_;
  size_t terms_ = 0;              // The lookups' keys, end to end.
  size_t parts_;                  // Runs of those, each for one thread.
  std::vector<uint32_t> counts_;  // Of each key's gradients: in each part, and then in all.
  size_t size_ = 0;
};

}  // namespace mxrec
