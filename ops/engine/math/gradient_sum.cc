#include "engine/math/gradient_sum.h"

#include <algorithm>

#include "engine/base/error.h"

namespace mxrec {

GradientSum::GradientSum(const int32_t* rows, size_t unique,
                         const std::vector<LookupGradient>& lookups)
    : rows_(rows), lookups_(lookups), counts_(unique) {
  uint32_t* const counts = counts_.data();
  for (const LookupGradient& lookup : lookups) {
    const Occurrences keys = lookup.keys;
    terms_ += keys.n;
#pragma GCC unroll 4
    for (size_t i = 0; i < keys.n; ++i) ++counts[keys.inverse_indices[i]];
  }
  if (terms_ > UINT32_MAX) {
    Fail(Code::kInvalidArgument, "One step has ", terms_, " gradients for one table, and ",
         UINT32_MAX, " is the most. Use smaller batches.");
  }
  size_t size = 0;
  for (size_t i = 0; i < unique; ++i) size += (counts[i] != 0) & (rows[i] >= 0);
  size_ = size;
}

// A counting sort. The gradients of keys with no row go after all the others.
Segments GradientSum::Arrange(size_t dim, int32_t* rows) const {
  constexpr size_t kBlock = 1024;
  const size_t unique = counts_.size();
  std::vector<uint32_t> starts(size_ + 1), cursors(unique);
  uint32_t front = 0, back = static_cast<uint32_t>(terms_);
  for (size_t i = 0, kept = 0; i < unique; ++i) {
    if (counts_[i] != 0 && rows_[i] >= 0) {
      cursors[i] = front;
      rows[kept] = rows_[i];
      starts[++kept] = front += counts_[i];
    } else {
      cursors[i] = back -= counts_[i];
    }
  }
  const bool is_weighted = std::any_of(lookups_.begin(), lookups_.end(), [](const auto& lookup) {
    return lookup.keys.weights != nullptr;
  });
  Segments segments(std::move(starts), terms_, is_weighted, DType::kFloat32, dim);
  const float** const terms = segments.rows();
  float* const weights = segments.weights();
  uint32_t* const next = cursors.data();
  for (const LookupGradient& lookup : lookups_) {
    const auto [keys, gradient] = lookup;
    // Two passes, so that no store's address waits for a count: see Select.
    uint32_t places[kBlock];
    for (size_t begin = 0; begin < keys.n; begin += kBlock) {
      const size_t end = std::min(keys.n, begin + kBlock);
#pragma GCC unroll 4
      for (size_t i = begin; i < end; ++i) places[i - begin] = next[keys.inverse_indices[i]]++;
#pragma GCC unroll 4
      for (size_t i = begin; i < end; ++i) {
        const uint32_t term = places[i - begin];
        terms[term] = gradient + (keys.bags != nullptr ? keys.bags[i] : i) * dim;
        if (is_weighted) weights[term] = keys.weights != nullptr ? keys.weights[i] : 1.0f;
      }
    }
  }
  return segments;
}

void GradientSum::Write(size_t dim, int32_t* rows, float* sums) const {
  Arrange(dim, rows).SumAll(sums);
}

}  // namespace mxrec
