#include "engine/math/segments.h"

#include "engine/math/simd.h"

namespace mxrec {
namespace {

struct Terms {
  const float* const* rows;
  const float* weights;
  size_t ahead, prefetch_end;
};

// Sums `kVectors` vectors of each row, from `column` on.
template <typename Set, DType kDType, size_t kVectors>
MXREC_INLINE inline void SumColumns(const Terms& terms, size_t begin, size_t end, size_t column,
                                    float* out) {
  using Floats = typename Set::Floats;
  constexpr size_t kBytes = kVectors * Set::kLanes * SizeOf(kDType);
  Floats sums[kVectors] = {};
  for (size_t i = begin; i < end; ++i) {
    if (column == 0) {
      InBursts<kBurst>(i, terms.prefetch_end + 1,
                       [&](size_t j) MXREC_INLINE { __builtin_prefetch(terms.rows[j]); });
    }
    const std::byte* later = AsBytes(terms.rows[std::min(i + terms.ahead, terms.prefetch_end)]);
#pragma GCC unroll 8
    for (size_t at = 0; at < kBytes; at += kLineBytes) {
      __builtin_prefetch(later + column * SizeOf(kDType) + at);
    }
    const float weight = terms.weights != nullptr ? terms.weights[i] : 1.0f;
#pragma GCC unroll 8
    for (size_t v = 0; v < kVectors; ++v) {
      Floats values;
      simd::Load<Set, kDType>(AsBytes(terms.rows[i]), column + v * Set::kLanes, values);
      sums[v] += weight * values;
    }
  }
#pragma GCC unroll 8
  for (size_t v = 0; v < kVectors; ++v) {
    const Floats sum = sums[v];
    std::memcpy(out + column + v * Set::kLanes, &sum, sizeof sum);
  }
}

template <DType kDType>
struct SumSegments {
  template <typename Set>
  MXREC_INLINE static void Run(const Segments& of, size_t begin, size_t end, size_t horizon,
                               float* out) {
    constexpr size_t kLanes = Set::kLanes;
    const size_t dim = of.dim();
    // Most terms are repeats of a few rows, so few of those in flight come from memory.
    const Terms terms{of.rows(), of.weights(), 2 * RowsAhead(RowWords(kDType, dim)),
                      of.start(horizon) - 1};
    for (size_t segment = begin; segment < end; ++segment, out += dim) {
      const size_t first = of.start(segment), last = of.start(segment + 1);
      size_t c = 0;
      for (; c + 8 * kLanes <= dim; c += 8 * kLanes) {
        SumColumns<Set, kDType, 8>(terms, first, last, c, out);
      }
      if (c + 4 * kLanes <= dim) {
        SumColumns<Set, kDType, 4>(terms, first, last, c, out);
        c += 4 * kLanes;
      }
      if (c + 2 * kLanes <= dim) {
        SumColumns<Set, kDType, 2>(terms, first, last, c, out);
        c += 2 * kLanes;
      }
      simd::ForEachVector<Set>(dim - c, [&](auto set, size_t column) MXREC_INLINE {
        SumColumns<decltype(set), kDType, 1>(terms, first, last, c + column, out);
      });
    }
  }
};

}  // namespace

Segments::Segments(std::vector<uint32_t> starts, size_t room, bool is_weighted, DType dtype,
                   size_t dim)
    : starts_(std::move(starts)),
      dim_(dim),
      rows_(Bytes::Allocate(room * sizeof(float*))),
      weights_(is_weighted ? Bytes::Allocate(room * sizeof(float)) : Bytes()),
      sum_(simd::CompiledFor<SumSegments>(dtype)) {}

}  // namespace mxrec
