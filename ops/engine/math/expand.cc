#include "engine/math/expand.h"

#include <algorithm>
#include <numeric>

#include "engine/base/error.h"
#include "engine/base/parallel.h"
#include "engine/math/segments.h"
#include "engine/math/simd.h"

namespace mxrec {
namespace {

constexpr size_t kLeastStreamedBytes = size_t{24} << 20;

MXREC_VECTORIZED uint32_t Largest(const int32_t* indices, size_t n) {
  uint32_t largest = 0;
  for (size_t i = 0; i < n; ++i) largest = std::max(largest, static_cast<uint32_t>(indices[i]));
  return largest;
}

MXREC_VECTORIZED bool IsSorted(const int32_t* values, size_t n) {
  uint32_t falls = 0;
  for (size_t i = 1; i < n; ++i) falls |= values[i] < values[i - 1];
  return falls == 0;
}

// Where the chosen rows are. `zeros` stands in for one that is negative.
void Locate(const Matrix from, const int32_t* indices, size_t n, const float* zeros,
            const float** rows) {
  const size_t words = from.words();
  for (size_t i = 0; i < n; ++i) {
    const int32_t row = from.order != nullptr ? from.order[indices[i]] : indices[i];
    rows[i] = (row >= 0 ? from.data : zeros) + std::max(row, 0) * words;
  }
}

// If it `streams`, each row of `out` is whole cache lines.
template <DType kDType>
struct CopyRows {
  template <typename Set>
  MXREC_INLINE static void Run(const float* const* rows, size_t n, size_t dim, size_t ahead,
                               bool streams, float* out) {
    const size_t words = RowWords(kDType, dim);
    for (size_t i = 0; i < n; ++i, out += dim) {
      InBursts<kBurst>(i, n, [&](size_t j) MXREC_INLINE { __builtin_prefetch(rows[j]); });
      if (i + ahead < n) PrefetchRest(rows[i + ahead], words);
      if (!Set::kStreams || !streams) {
        simd::WidenRow<Set, kDType>(AsBytes(rows[i]), dim, out);
      } else if constexpr (Set::kStreams) {
        for (size_t column = 0; column < dim; column += Set::kLanes) {
          typename Set::Floats values;
          simd::Load<Set, kDType>(AsBytes(rows[i]), column, values);
          Set::Stream(values, out + column);
        }
      }
    }
    if constexpr (Set::kStreams) Set::EndStreaming();
  }
};

// For sorted bags.
std::vector<uint32_t> StartsOfBags(Occurrences keys, size_t bags) {
  std::vector<uint32_t> starts(bags + 1);
  uint32_t* const ends = starts.data() + 1;
#pragma GCC unroll 4
  for (size_t i = 0; i < keys.n; ++i) ends[keys.bags[i]] = static_cast<uint32_t>(i + 1);
  for (size_t bag = 1; bag < bags; ++bag) ends[bag] = std::max(ends[bag], ends[bag - 1]);
  return starts;
}

void PoolUnsorted(Matrix from, Occurrences keys, size_t bags, float* out) {
  std::vector<uint32_t> next(bags + 1);
  for (size_t i = 0; i < keys.n; ++i) ++next[keys.bags[i] + 1];
  std::partial_sum(next.begin(), next.end(), next.begin());
  std::vector<int32_t> indices(keys.n), sorted_bags(keys.n);
  std::vector<float> weights(keys.weights != nullptr ? keys.n : 0);
  for (size_t i = 0; i < keys.n; ++i) {
    const uint32_t place = next[keys.bags[i]]++;
    indices[place] = keys.inverse_indices[i];
    sorted_bags[place] = keys.bags[i];
    if (keys.weights != nullptr) weights[place] = keys.weights[i];
  }
  const float* sorted_weights = keys.weights != nullptr ? weights.data() : nullptr;
  PoolRows(from, {keys.n, indices.data(), sorted_bags.data(), sorted_weights}, bags, out);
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
  constexpr size_t kBlock = 2048;
  const auto copy = simd::CompiledFor<CopyRows>(from.dtype);
  const std::vector<float> zeros(from.words());
  // With an order, most indices are repeats, and few of the rows in flight come from memory.
  const size_t ahead = RowsAhead(from.words()) * (from.order != nullptr ? 2 : 1);
  // Such a result would leave the CPU's caches before it is read, and push the table's rows out.
  const bool streams = n * from.dim * sizeof(float) >= kLeastStreamedBytes &&
                       from.dim % kLineFloats == 0 &&
                       reinterpret_cast<uintptr_t>(out) % kLineBytes == 0;
  ParallelFor(n, std::min(kBlock, 2 * GrainOfRows(from.dim)), [&](size_t begin, size_t end) {
    const float* rows[kBlock];
    Locate(from, indices + begin, end - begin, zeros.data(), rows);
    copy(rows, end - begin, from.dim, ahead, streams, out + begin * from.dim);
    for (size_t i = begin; found != nullptr && i < end; ++i) {
      found[i] = rows[i - begin] != zeros.data();
    }
  });
}

void PoolRows(Matrix from, Occurrences keys, size_t bags, float* out) {
  if (!IsSorted(keys.bags, keys.n)) return PoolUnsorted(from, keys, bags, out);
  const Segments segments(StartsOfBags(keys, bags), keys.n, keys.weights != nullptr, from.dtype,
                          from.dim);
  const std::vector<float> zeros(from.words());
  segments.ForEachPiece(1, [&](size_t begin, size_t end) {
    const size_t first = segments.start(begin), n = segments.start(end) - first;
    Locate(from, keys.inverse_indices + first, n, zeros.data(), segments.rows() + first);
    if (keys.weights != nullptr) std::copy_n(keys.weights + first, n, segments.weights() + first);
    segments.Sum(begin, end, end, out + begin * from.dim);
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
