#pragma once

#include <cstddef>
#include <cstdint>

namespace mxrec {

using Key = int64_t;

// Never stored or counted. Every other int64 is a key.
constexpr Key kNoKey = -1;

// A cache row number that stands for no row.
constexpr int32_t kNoRow = -1;

// The SplitMix64 finalizer, a bijection. Initial rows and key owners derive from it, so it is part
// of what checkpoints mean and can never change.
constexpr uint64_t Mix64(uint64_t x) {
  x = (x ^ (x >> 30)) * 0xbf58476d1ce4e5b9ULL;
  x = (x ^ (x >> 27)) * 0x94d049bb133111ebULL;
  return x ^ (x >> 31);
}

// Maps 32 uniform bits to [0, n) without a division.
constexpr uint32_t ScaleTo(uint32_t bits, uint32_t n) {
  return static_cast<uint32_t>((uint64_t{bits} * n) >> 32);
}

// The rank that holds `key`. Independent of the hash that places it in that rank's index.
constexpr uint32_t OwnerOf(Key key, uint32_t ranks) {
  return ScaleTo(Mix64(static_cast<uint64_t>(key) ^ 0x6f776e65725f6f66ULL) >> 32, ranks);
}

}  // namespace mxrec
