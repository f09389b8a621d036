#include "engine/math/gradient_sort.h"

#include <algorithm>
#include <functional>

#include "engine/base/error.h"

namespace mxrec {
namespace {

// Each part costs a pass over the unique keys, which one thread makes.
constexpr size_t kLeastPartTerms = 16384, kMostParts = 4;
constexpr size_t kSortBlock = 1024;

}  // namespace

// Calls `visit(counts, lookup, begin, end)` on each part's keys, in their order, a block at a time.
template <typename Visit>
void GradientSort::ForEachBlock(uint32_t* counts, const Visit& visit) const {
  ParallelFor(parts_, 1, [&](size_t part, size_t) {
    const size_t first = terms_ * part / parts_, last = terms_ * (part + 1) / parts_;
    size_t before = 0;
    for (const LookupGradient& lookup : lookups_) {
      const size_t end = std::min(last, before + lookup.keys.n);
      for (size_t term = std::max(first, before); term < end; term += kSortBlock) {
        visit(counts + part * unique_, lookup, term - before,
              std::min(end, term + kSortBlock) - before);
      }
      before += lookup.keys.n;
    }
  });
}

GradientSort::GradientSort(const int32_t* rows, size_t unique,
                           const std::vector<LookupGradient>& lookups)
    : rows_(rows), lookups_(lookups), unique_(unique) {
  for (const LookupGradient& lookup : lookups) terms_ += lookup.keys.n;
  if (terms_ > UINT32_MAX) {
    Fail(Code::kInvalidArgument, "One step has ", terms_, " gradients for one table, and ",
         UINT32_MAX, " is the most. Use smaller batches.");
  }
  parts_ = std::clamp<size_t>(terms_ / kLeastPartTerms, 1, std::min<size_t>(Threads(), kMostParts));
  counts_.resize((parts_ + 1) * unique);
  ForEachBlock(counts_.data(),
               [](uint32_t* counts, const LookupGradient& lookup, size_t begin, size_t end) {
                 const int32_t* const indices = lookup.keys.inverse_indices;
#pragma GCC unroll 4
                 for (size_t i = begin; i < end; ++i) ++counts[indices[i]];
               });
  uint32_t* const totals = counts_.data() + parts_ * unique;
  for (size_t part = 0; part < parts_; ++part) {
    std::transform(totals, totals + unique, counts_.data() + part * unique, totals, std::plus());
  }
  size_t size = 0;
  for (size_t i = 0; i < unique; ++i) size += (totals[i] != 0) & (rows[i] >= 0);
  size_ = size;
}

// A counting sort. The gradients of keys with no row go after all the others.
Segments GradientSort::Arrange(size_t dim, int32_t* rows) const {
  const size_t unique = unique_;
  const uint32_t* const totals = counts_.data() + parts_ * unique;
  const Bytes memory = Bytes::Allocate(parts_ * unique * sizeof(uint32_t));
  uint32_t* const cursors = memory.as<uint32_t>();
  std::vector<uint32_t> starts(size_ + 1);
  uint32_t front = 0, back = static_cast<uint32_t>(terms_);
  for (size_t i = 0, kept = 0; i < unique; ++i) {
    const uint32_t total = totals[i];
    if (total != 0 && rows_[i] >= 0) {
      cursors[i] = front;
      rows[kept] = rows_[i];
      starts[++kept] = front += total;
    } else {
      cursors[i] = back -= total;
    }
  }
  for (size_t at = 0; at + unique < parts_ * unique; at += unique) {
    std::transform(cursors + at, cursors + at + unique, &counts_[at], cursors + at + unique,
                   std::plus());
  }
  const bool is_weighted = std::any_of(lookups_.begin(), lookups_.end(), [](const auto& lookup) {
    return lookup.keys.weights != nullptr;
  });
  Segments segments(std::move(starts), terms_, is_weighted, DType::kFloat32, dim);
  ForEachBlock(cursors,
               [dim, terms = segments.rows(), weights = segments.weights()](
                   uint32_t* next, const LookupGradient& lookup, size_t begin, size_t end) {
                 const auto [keys, gradient] = lookup;
                 // Two passes, so that no store's address waits for a count: see Select.
                 uint32_t places[kSortBlock];
#pragma GCC unroll 4
                 for (size_t i = begin; i < end; ++i)
                   places[i - begin] = next[keys.inverse_indices[i]]++;
#pragma GCC unroll 4
                 for (size_t i = begin; i < end; ++i) {
                   const uint32_t term = places[i - begin];
                   terms[term] = gradient + (keys.bags != nullptr ? keys.bags[i] : i) * dim;
                   if (weights != nullptr)
                     weights[term] = keys.weights != nullptr ? keys.weights[i] : 1.0f;
                 }
               });
  return segments;
}

}  // namespace mxrec
