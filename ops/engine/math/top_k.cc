#include "engine/math/top_k.h"

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <limits>
#include <utility>

#if defined(__x86_64__)
#include <xmmintrin.h>
#endif

namespace mxrec {
namespace {

using FloatLimits = std::numeric_limits<float>;
constexpr float kMinusInfinity = -FloatLimits::infinity();
constexpr size_t kMostTileRows = 64;

// TensorFlow's threads take subnormals for zero and Python's do not, so a score would depend on
// which thread computed it.
class WithoutSubnormals {
 public:
#if defined(__x86_64__)
  WithoutSubnormals() : before_(_mm_getcsr()) { _mm_setcsr(before_ | 0x8040); }
  ~WithoutSubnormals() { _mm_setcsr(before_); }

 private:
  const unsigned before_;
#elif defined(__aarch64__)
  WithoutSubnormals() {
    asm volatile("mrs %0, fpcr" : "=r"(before_));
    Set(before_ | uint64_t{1} << 24);
  }
  ~WithoutSubnormals() { Set(before_); }

 private:
  static void Set(uint64_t flags) { asm volatile("msr fpcr, %0" : : "r"(flags) : "memory"); }
  uint64_t before_;
#else
  WithoutSubnormals() {}
#endif
};

template <int kLanes>
struct VectorOf {
  typedef float Floats __attribute__((vector_size(kLanes * sizeof(float))));
  typedef int32_t Bits __attribute__((vector_size(kLanes * sizeof(float))));
};

// Interleaves two vectors into `out[0]` and `out[1]`.
template <typename Floats, int... kLane>
MXREC_INLINE inline void Interleave(const Floats& a, const Floats& b, Floats* out,
                                    std::integer_sequence<int, kLane...>) {
  constexpr int kLanes = sizeof...(kLane);
#if defined(__clang__)
  out[0] = __builtin_shufflevector(a, b, (kLane / 2 + kLane % 2 * kLanes)...);
  out[1] = __builtin_shufflevector(a, b, ((kLanes + kLane) / 2 + kLane % 2 * kLanes)...);
#else
  using Bits = typename VectorOf<kLanes>::Bits;
  out[0] = __builtin_shuffle(a, b, Bits{(kLane / 2 + kLane % 2 * kLanes)...});
  out[1] = __builtin_shuffle(a, b, Bits{((kLanes + kLane) / 2 + kLane % 2 * kLanes)...});
#endif
}

// Copies `kRows` rows to `tile` [dim, kRows], a square at a time, and prefetches those of `ahead`.
template <int kLanes, size_t kRows>
MXREC_INLINE inline void TransposeRows(const float* const* rows, const float* const* ahead,
                                       size_t dim, float* tile) {
  using Floats = typename VectorOf<kLanes>::Floats;
  constexpr int kRounds = __builtin_ctz(kLanes);
  for (size_t first = 0; first < kRows; first += kLanes) {
    for (size_t next = 0; next < dim; next += kLanes) {
      const size_t column = std::min(next, dim - kLanes);  // The last square may overlap.
      Floats square[2][kLanes];
#pragma GCC unroll 16
      for (int i = 0; i < kLanes; ++i) {
        std::memcpy(&square[0][i], rows[first + i] + column, sizeof(Floats));
        __builtin_prefetch(ahead[first + i] + column);
      }
#pragma GCC unroll 4
      for (int round = 0; round < kRounds; ++round) {
#pragma GCC unroll 8
        for (int i = 0; i < kLanes / 2; ++i) {
          Interleave(square[round % 2][i], square[round % 2][i + kLanes / 2],
                     &square[1 - round % 2][2 * i], std::make_integer_sequence<int, kLanes>());
        }
      }
#pragma GCC unroll 16
      for (int i = 0; i < kLanes; ++i) {
        std::memcpy(tile + (column + i) * kRows + first, &square[kRounds % 2][i], sizeof(Floats));
      }
    }
  }
}

template <typename Bits>
MXREC_INLINE inline bool AllNegative(const Bits& bits) {
  constexpr uint64_t kSigns = 0x8000000080000000;
  uint64_t words[sizeof(Bits) / sizeof(uint64_t)], all = kSigns;
  std::memcpy(words, &bits, sizeof(Bits));
#pragma GCC unroll 8
  for (uint64_t word : words) all &= word;
  return all == kSigns;
}

}  // namespace

// A lane holds one row's sum, so no sum is ever split across lanes, whatever their number.
struct TopKKernels {
  // Scores the tile against `kQueries` queries, with the sums in registers.
  template <int kLanes, int kVectors, int kQueries>
  MXREC_INLINE static inline void Score(TopK& best, size_t first_query, const Key* keys, size_t n) {
    using Floats = typename VectorOf<kLanes>::Floats;
    using Bits = typename VectorOf<kLanes>::Bits;
    const size_t dim = best.queries_.dim;
    const float* const queries = best.queries_.row(first_query);
    const auto* tile = reinterpret_cast<const std::byte*>(best.tile_.data());
    Floats sums[kQueries][kVectors] = {};
    for (size_t column = 0; column < dim; ++column) {
#pragma GCC unroll 4
      for (int v = 0; v < kVectors; ++v, tile += sizeof(Floats)) {
        Floats values;
        std::memcpy(&values, tile, sizeof(Floats));
#pragma GCC unroll 4
        for (int q = 0; q < kQueries; ++q) sums[q][v] += values * queries[q * dim + column];
      }
    }
    // Few scores reach their bar. The sign of a difference tells, with no comparison of vectors.
    Bits below[kQueries], all_below = ~Bits{};
#pragma GCC unroll 4
    for (int q = 0; q < kQueries; ++q) {
      const float bar = best.bars_[first_query + q];
      below[q] = Bits{} - (bar != kMinusInfinity);
#pragma GCC unroll 4
      for (int v = 0; v < kVectors; ++v) below[q] &= reinterpret_cast<Bits>(sums[q][v] - bar);
      all_below &= below[q];
    }
    if (AllNegative(all_below)) return;
    float scores[kQueries][kVectors * kLanes];
    bool reaches[kQueries];
#pragma GCC unroll 4
    for (int q = 0; q < kQueries; ++q) {
      reaches[q] = !AllNegative(below[q]);
#pragma GCC unroll 4
      for (int v = 0; v < kVectors; ++v) {
        const Floats sum = sums[q][v];
        std::memcpy(&scores[q][v * kLanes], &sum, sizeof(Floats));
      }
    }
    for (int q = 0; q < kQueries; ++q) {
      if (reaches[q]) best.Offer(first_query + q, scores[q], keys, n);
    }
  }

  template <int kLanes, int kVectors>
  MXREC_INLINE static inline void Add(TopK& best, const Key* keys, const float* const* rows,
                                      size_t n) {
    constexpr size_t kRows = kLanes * kVectors, kAhead = std::max<size_t>(kRows, 32);
    static_assert(kRows <= kMostTileRows);
    const size_t dim = best.queries_.dim, queries = best.queries_.rows;
    float* const tile = reinterpret_cast<float*>(best.tile_.data());
    const float* padded[kRows];
    for (size_t begin = 0; begin < n; begin += kRows) {
      const size_t count = std::min(kRows, n - begin);
      const float* const* own = rows + begin;
      if (count < kRows) {
        for (size_t i = 0; i < kRows; ++i) padded[i] = own[std::min(i, count - 1)];
        own = padded;
      }
      const float* const* ahead = begin + kAhead + kRows <= n ? own + kAhead : own;
      if (dim >= kLanes) {
        TransposeRows<kLanes, kRows>(own, ahead, dim, tile);
      } else if (dim >= 4) {
        TransposeRows<4, kRows>(own, ahead, dim, tile);
      } else {
        for (size_t i = 0; i < dim * kRows; ++i) tile[i] = own[i % kRows][i / kRows];
      }
      size_t q = 0;
      for (; q + 4 <= queries; q += 4) Score<kLanes, kVectors, 4>(best, q, keys + begin, count);
      for (; q < queries; ++q) Score<kLanes, kVectors, 1>(best, q, keys + begin, count);
    }
  }

#if defined(__x86_64__)
  __attribute__((target("avx512f"))) static void Add16(TopK& best, const Key* keys,
                                                       const float* const* rows, size_t n) {
    Add<16, 4>(best, keys, rows, n);
  }
  __attribute__((target("avx2"))) static void Add8(TopK& best, const Key* keys,
                                                   const float* const* rows, size_t n) {
    Add<8, 2>(best, keys, rows, n);
  }
#endif
  __attribute__((noinline)) static void Add4(TopK& best, const Key* keys, const float* const* rows,
                                             size_t n) {
    Add<4, 2>(best, keys, rows, n);
  }
};

int TopK::WidestVector() {
#if defined(__x86_64__)
  if (__builtin_cpu_supports("avx512f")) return 16;
  if (__builtin_cpu_supports("avx2")) return 8;
#endif
  return 4;
}

TopK::TopK(Matrix queries, size_t k, int lanes)
    : queries_(queries),
      k_(k),
      lanes_(lanes),
      heaps_(queries.rows),
      bars_(queries.rows, kMinusInfinity),
      tile_(queries.dim * kMostTileRows / kLineFloats) {}

void TopK::Add(const Key* keys, const float* const* rows, size_t n) {
  if (k_ == 0) return;
  const WithoutSubnormals flushing;
#if defined(__x86_64__)
  if (lanes_ == 16) return TopKKernels::Add16(*this, keys, rows, n);
  if (lanes_ == 8) return TopKKernels::Add8(*this, keys, rows, n);
#endif
  TopKKernels::Add4(*this, keys, rows, n);
}

__attribute__((noinline)) void TopK::Offer(size_t query, const float* scores, const Key* keys,
                                           size_t n) {
  float bar = bars_[query];
  for (size_t i = 0; i < n; ++i) {
    const float score = scores[i];
    if (score < bar) continue;
    Offer(query, std::isnan(score) ? Entry{kMinusInfinity, FloatLimits::quiet_NaN(), keys[i]}
                                   : Entry{score, score, keys[i]});
    bar = bars_[query];
  }
}

void TopK::Offer(size_t query, const Entry& entry) {
  std::vector<Entry>& heap = heaps_[query];
  if (heap.size() < k_) {
    heap.push_back(entry);
    if (heap.size() < k_) return;
    std::make_heap(heap.begin(), heap.end());
  } else if (entry < heap[0]) {
    size_t hole = 0;
    for (size_t child = 1; child < k_; child = 2 * hole + 1) {
      child += child + 1 < k_ && heap[child] < heap[child + 1];
      if (heap[child] < entry) break;
      heap[std::exchange(hole, child)] = heap[child];
    }
    heap[hole] = entry;
  } else {
    return;
  }
  // Strictly below the worst, which a smaller key may tie with.
  const float worst = std::min(heap[0].order, FloatLimits::max());
  bars_[query] = worst - std::max(std::abs(worst) * 0x1p-22f, FloatLimits::min());
}

void TopK::Merge(const TopK& other) {
  for (size_t query = 0; query < heaps_.size(); ++query) {
    for (const Entry& entry : other.heaps_[query]) Offer(query, entry);
  }
}

void TopK::Write(float* scores, Key* keys) {
  for (std::vector<Entry>& heap : heaps_) {
    std::sort(heap.begin(), heap.end());
    for (const Entry& entry : heap) {
      *scores++ = entry.score;
      *keys++ = entry.key;
    }
    scores = std::fill_n(scores, k_ - heap.size(), kMinusInfinity);
    keys = std::fill_n(keys, k_ - heap.size(), kNoKey);
  }
}

}  // namespace mxrec
