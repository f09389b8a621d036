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

constexpr size_t kLineBytes = 64, kLineFloats = kLineBytes / sizeof(float);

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

// Calls `move(offset, length)` on pieces of [0, bytes) whose lengths are constants, so that a short
// copy becomes a few vector moves, where memcpy would be a call.
template <typename Move>
MXREC_INLINE inline void ForEachPiece(size_t bytes, Move move) {
  size_t at = 0;
  for (; at + kLineBytes <= bytes; at += kLineBytes) move(at, kLineBytes);
  for (; at + 16 <= bytes; at += 16) move(at, 16);
  if (at == bytes) return;
  for (; at + 4 <= bytes; at += 4) move(at, 4);
  for (; at < bytes; ++at) move(at, 1);
}

// T is float, or std::byte for a record or one of its fields.
template <typename T>
MXREC_INLINE inline void CopyRow(T* to, const T* from, size_t n) {
  ForEachPiece(n * sizeof(T), [=](size_t at, size_t length) MXREC_INLINE {
    std::memcpy(reinterpret_cast<char*>(to) + at, reinterpret_cast<const char*>(from) + at, length);
  });
}

MXREC_INLINE inline void SwapRows(std::byte* first, std::byte* second, size_t bytes) {
  ForEachPiece(bytes, [=](size_t at, size_t length) MXREC_INLINE {
    std::byte held[kLineBytes];
    std::memcpy(held, first + at, length);
    std::memcpy(first + at, second + at, length);
    std::memcpy(second + at, held, length);
  });
}

// Beyond its first lines, the CPU follows a row by itself.
template <typename T>
MXREC_INLINE inline void PrefetchRow(const T* row, size_t n) {
  constexpr size_t kLine = kLineBytes / sizeof(T);
  const size_t end = n < 8 * kLine ? n : 8 * kLine;
  for (size_t at = 0; at < end; at += kLine) __builtin_prefetch(row + at);
  asm volatile("");  // Or GCC finds that a function which only prefetches has no effect.
}

// The same but for its first line.
MXREC_INLINE inline void PrefetchRest(const float* row, size_t n) {
  if (n > kLineFloats) PrefetchRow(row + kLineFloats, n - kLineFloats);
}

constexpr size_t kBurst = 32;

// For turn `i` of a loop over `n` items. Every kCount turns it calls `prefetch` on the kCount items
// after the next ones. A prefetch stays among the CPU's instructions in flight until its page is
// found, which takes long in a virtual machine. Back to back, many of those searches overlap.
template <size_t kCount, typename Prefetch>
MXREC_INLINE inline void InBursts(size_t i, size_t n, Prefetch prefetch) {
  if (i % kCount != 0) return;
  const size_t end = i + 2 * kCount < n ? i + 2 * kCount : n;
#pragma GCC unroll 4
  for (size_t j = i == 0 ? 0 : i + kCount; j < end; ++j) prefetch(j);
  asm volatile("");  // Or GCC finds that a loop which only prefetches has no effect.
}

// How many rows of `n` T to prefetch ahead, to keep about 48 cache lines in flight.
template <typename T = float>
constexpr size_t RowsAhead(size_t n) {
  return 2 + 48 * kLineBytes / (n * sizeof(T) + 32);
}

}  // namespace mxrec
