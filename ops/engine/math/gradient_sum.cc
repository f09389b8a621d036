#include "engine/math/gradient_sum.h"

#include <algorithm>

#include "engine/base/parallel.h"
#include "engine/math/vector.h"

namespace mxrec {
namespace {

// Threads own the result's rows in alternating stripes, which spreads the frequent keys over them.
constexpr size_t kStripeRows = 64;
constexpr size_t kBlock = 1024;

struct Share {
  uint32_t part;
  uint32_t parts;  // A power of two.

  bool Owns(int32_t target) const {
    return (target >= 0) & ((static_cast<uint32_t>(target) / kStripeRows & (parts - 1)) == part);
  }
};

MXREC_VECTORIZED void AddTerm(const GradientTerm& term, const int32_t* targets, Share share,
                              size_t dim, float* sums) {
  const Occurrences keys = term.keys;
  const size_t ahead = RowsAhead(2 * dim);
  uint32_t sources[kBlock];
  int32_t owned[kBlock];
  for (size_t begin = 0; begin < keys.n; begin += kBlock) {
    size_t n = 0;
    for (size_t i = begin, end = std::min(keys.n, begin + kBlock); i < end; ++i) {
      sources[n] = static_cast<uint32_t>(i);
      owned[n] = targets[keys.positions[i]];
      n += share.Owns(owned[n]);
    }
    const auto gradient_of = [&](size_t i) MXREC_INLINE {
      return term.gradient + (keys.bags != nullptr ? keys.bags[sources[i]] : sources[i]) * dim;
    };
    for (size_t i = 0; i < n; ++i) {
      if (i + ahead < n) {
        PrefetchRow(sums + owned[i + ahead] * dim, dim);
        PrefetchRow(gradient_of(i + ahead), dim);
      }
      const float* gradient = gradient_of(i);
      const float weight = keys.weights != nullptr ? keys.weights[sources[i]] : 1.0f;
      float* sum = sums + owned[i] * dim;
      ForEachColumn(dim, [&](size_t c) MXREC_INLINE { sum[c] += weight * gradient[c]; });
    }
  }
}

}  // namespace

GradientSum::GradientSum(const int32_t* rows, size_t unique, const std::vector<GradientTerm>& terms)
    : rows_(rows), terms_(terms), targets_(unique) {
  for (const GradientTerm& term : terms) {
    for (size_t i = 0; i < term.keys.n; ++i) targets_[term.keys.positions[i]] = 1;
  }
  for (size_t i = 0; i < unique; ++i) {
    targets_[i] = targets_[i] != 0 && rows[i] >= 0 ? static_cast<int32_t>(size_++) : -1;
  }
}

void GradientSum::Write(size_t dim, int32_t* rows, float* sums) const {
  for (size_t i = 0; i < targets_.size(); ++i) {
    if (targets_[i] >= 0) rows[targets_[i]] = rows_[i];
  }
  size_t keys = 0;
  for (const GradientTerm& term : terms_) keys += term.keys.n;
  const size_t most_parts = std::min<size_t>(Threads(), keys / (4 * GrainOfRows(dim)));
  uint32_t parts = 1;
  while (2 * parts <= most_parts) parts *= 2;

  ParallelFor(parts, 1, [&](size_t part, size_t) {
    for (size_t row = part * kStripeRows; row < size_; row += parts * kStripeRows) {
      std::fill_n(sums + row * dim, std::min(kStripeRows, size_ - row) * dim, 0.0f);
    }
    for (const GradientTerm& term : terms_) {
      AddTerm(term, targets_.data(), {static_cast<uint32_t>(part), parts}, dim, sums);
    }
  });
}

}  // namespace mxrec
