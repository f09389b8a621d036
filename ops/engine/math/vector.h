#pragma once

#include <cstddef>
#include <cstring>

// Compiles a function once for each instruction set. The loader picks the one that the CPU has.
#if defined(__x86_64__) && !defined(MXREC_NO_CLONES)
#define MXREC_VECTORIZED __attribute__((target_clones("avx512f", "avx2", "default")))
#else
#define MXREC_VECTORIZED
#endif

// For what a vectorized function calls, which would otherwise be compiled for the oldest CPU.
#define MXREC_INLINE __attribute__((always_inline))

namespace mxrec {

constexpr size_t kLineFloats = 16;

// Calls `lane(column)` for each column of a row. No call reads what another writes. Blocks of a
// fixed length become straight vector code, which a short row needs and a plain loop does not give.
template <typename Lane>
MXREC_INLINE inline void ForEachColumn(size_t dim, Lane lane) {
  size_t column = 0;
  for (; column + kLineFloats <= dim; column += kLineFloats) {
#pragma GCC ivdep
#pragma GCC unroll 1
    for (size_t i = 0; i < kLineFloats; ++i) lane(column + i);
  }
  for (; column + 4 <= dim; column += 4) {
#pragma GCC ivdep
#pragma GCC unroll 1
    for (size_t i = 0; i < 4; ++i) lane(column + i);
  }
  for (size_t i = 0; i < dim % 4; ++i) lane(column + i);
}

MXREC_INLINE inline void CopyRow(float* to, const float* from, size_t dim) {
  size_t column = 0;
  for (; column + kLineFloats <= dim; column += kLineFloats) {
    std::memcpy(to + column, from + column, kLineFloats * sizeof(float));
  }
  for (; column + 4 <= dim; column += 4) std::memcpy(to + column, from + column, 4 * sizeof(float));
  for (size_t i = 0; i < dim % 4; ++i) to[column + i] = from[column + i];
}

// Beyond its first lines, the CPU follows a row by itself.
MXREC_INLINE inline void PrefetchRow(const float* row, size_t dim) {
  const size_t floats = dim < 8 * kLineFloats ? dim : 8 * kLineFloats;
  for (size_t column = 0; column < floats; column += kLineFloats) __builtin_prefetch(row + column);
  asm volatile("");  // Or GCC finds that a function which only prefetches has no effect.
}

// How many rows ahead to prefetch, to keep about 48 cache lines in flight.
constexpr size_t RowsAhead(size_t floats) { return 2 + 48 * kLineFloats / (floats + 8); }

}  // namespace mxrec
