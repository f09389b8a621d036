#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>

namespace mxrec {

// Lists in `chosen` the numbers below `n` that pass `test`, in order, and gives how many there are.
//
// No branch and no store's address depends on one test. Many hosts keep a load from passing a store
// whose address is not yet known, and there each test would otherwise wait for the one before.
template <typename Index, typename Test>
__attribute__((always_inline)) inline size_t Select(size_t n, Index* chosen, Test test) {
  size_t count = 0;
  for (size_t begin = 0; begin < n; begin += 64) {
    const size_t block = std::min<size_t>(64, n - begin);
    uint64_t passed = 0;
    for (size_t i = 0; i < block; ++i) passed |= uint64_t{test(begin + i)} << i;
    for (; passed != 0; passed &= passed - 1) {
      chosen[count++] = static_cast<Index>(begin + __builtin_ctzll(passed));
    }
  }
  return count;
}

}  // namespace mxrec
