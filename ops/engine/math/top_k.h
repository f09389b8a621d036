#pragma once

#include <cstddef>
#include <vector>

#include "engine/base/keys.h"
#include "engine/math/expand.h"
#include "engine/math/vector.h"

namespace mxrec {

// For each query, the `k` keys whose rows have the largest inner products with it.
//
// A score is its products added up from the first column to the last, with subnormals as zero, so
// neither the order of the rows nor the instruction set changes a bit. Of equal scores the smaller
// key comes first, and NaN counts as minus infinity. Not thread-safe: each thread fills one.
class TopK {
 public:
  // The floats in a vector of this CPU: 16, 8 or 4. A smaller one of these works too.
  static int WidestVector();

  // `queries` outlive it.
  TopK(Matrix queries, size_t k, int lanes = WidestVector());

  // No key comes twice, in this or in one that is merged with it.
  void Add(const Key* keys, const float* const* rows, size_t n);
  void Merge(const TopK& other);
  // Fills `scores` and `keys` [queries, k], the best first. Minus infinity and kNoKey fill up
  // what too few rows leave. Nothing can be added afterwards.
  void Write(float* scores, Key* keys);

 private:
  friend struct TopKKernels;

  struct Entry {
    float order;  // The score, but for NaN.
    float score;
    Key key;

    bool operator<(const Entry& other) const {
      return order > other.order || (order == other.order && key < other.key);
    }
  };
  struct alignas(kLineBytes) Line {
    float values[kLineFloats];
  };

  void Offer(size_t query, const float* scores, const Key* keys, size_t n);
  void Offer(size_t query, const Entry& entry);

  Matrix queries_;
  size_t k_;
  int lanes_;
  std::vector<std::vector<Entry>> heaps_;  // For each query, with its worst entry on top.
  std::vector<float> bars_;                // For each query: a little below any score that enters.
  std::vector<Line> tile_;                 // A few rows, column by column.
};

}  // namespace mxrec
