#include "engine/math/expand.h"

#include <algorithm>

#include "engine/base/error.h"
#include "engine/base/parallel.h"
#include "engine/math/simd.h"

namespace mxrec {
namespace {

MXREC_VECTORIZED uint32_t Largest(const int32_t* indices, size_t n) {
  uint32_t largest = 0;
  for (size_t i = 0; i < n; ++i) largest = std::max(largest, static_cast<uint32_t>(indices[i]));
  return largest;
}

template <DType kDType>
struct GatherRange {
  template <typename Set>
  MXREC_INLINE static void Run(const Matrix from, const int32_t* indices, size_t n, float* out) {
    const size_t dim = from.dim, words = RowWords(kDType, dim), ahead = RowsAhead(words);
    for (size_t i = 0; i < n; ++i, out += dim) {
      if (i + ahead < n) PrefetchRow(from.data + std::max(indices[i + ahead], 0) * words, words);
      if (indices[i] >= 0) {
        simd::WidenRow<Set, kDType>(AsBytes(from.data + indices[i] * words), dim, out);
      } else {
        std::fill_n(out, dim, 0.0f);
      }
    }
  }
};

MXREC_VECTORIZED void PoolRange(Matrix from, Occurrences keys, size_t begin, size_t end,
                                float* out) {
  const size_t dim = from.dim, ahead = RowsAhead(dim);
  for (size_t i = begin; i < end; ++i) {
    if (i + ahead < end) PrefetchRow(from.row(keys.inverse_indices[i + ahead]), dim);
    const float* row = from.row(keys.inverse_indices[i]);
    const float weight = keys.weights != nullptr ? keys.weights[i] : 1.0f;
    float* sum = out + keys.bags[i] * dim;
    ForEachColumn(dim, [&](size_t c) MXREC_INLINE { sum[c] += weight * row[c]; });
  }
}

}  // namespace

void CheckIndices(const int32_t* indices, size_t n, size_t end, const char* what) {
  if (n == 0) return;
  const uint32_t largest = Largest(indices, n);
  if (largest < end) return;
  Fail(Code::kInvalidArgument, what, " ", static_cast<int32_t>(largest), " is not in [0, ", end,
       ").");
}

void GatherRows(Matrix from, const int32_t* indices, size_t n, float* out, bool* found) {
  const auto gather = simd::CompiledFor<GatherRange>(from.dtype);
  ParallelFor(n, GrainOfRows(from.dim), [&](size_t begin, size_t end) {
    gather(from, indices + begin, end - begin, out + begin * from.dim);
    if (found != nullptr)
      std::transform(indices + begin, indices + end, found + begin,
                     [](int32_t i) { return i >= 0; });
  });
}

void PoolRows(Matrix from, Occurrences keys, size_t bags, float* out) {
  std::fill_n(out, bags * from.dim, 0.0f);
  const int32_t* last = keys.bags + keys.n;
  if (!std::is_sorted(keys.bags, last)) return PoolRange(from, keys, 0, keys.n, out);
  // A bag belongs to the piece that holds its last key.
  const auto bag_start = [&](size_t i) -> size_t {
    return i == keys.n ? i : std::lower_bound(keys.bags, last, keys.bags[i]) - keys.bags;
  };
  ParallelFor(keys.n, 4 * GrainOfRows(from.dim), [&](size_t begin, size_t end) {
    PoolRange(from, keys, bag_start(begin), bag_start(end), out);
  });
}

void PoolWeightGradient(Matrix from, Occurrences keys, Matrix gradient, float* out) {
  ParallelFor(keys.n, GrainOfRows(from.dim), [&](size_t begin, size_t end) {
    for (size_t i = begin; i < end; ++i) {
      const float* row = from.row(keys.inverse_indices[i]);
      const float* incoming = gradient.row(keys.bags[i]);
      float sum = 0;
      for (size_t c = 0; c < from.dim; ++c) sum += row[c] * incoming[c];
      out[i] = sum;
    }
  });
}

}  // namespace mxrec
