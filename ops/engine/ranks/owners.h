#pragma once

#include <algorithm>
#include <cstdint>
#include <vector>

#include "engine/base/keys.h"

namespace mxrec {

// An order of distinct keys in which each rank's keys are together, and otherwise as they were.
struct OwnerOrder {
  // With `pad_to`, each rank's part is that long. Throws if one has more keys.
  OwnerOrder(const Key* keys, size_t n, uint32_t ranks, size_t pad_to = 0);

  // Fills `out` [size] with `values` [n] in this order, and with `padding` between.
  template <typename T>
  void Arrange(const T* values, T padding, T* out) const {
    if (size != new_indices.size()) std::fill_n(out, size, padding);
    for (size_t i = 0; i < new_indices.size(); ++i) out[new_indices[i]] = values[i];
  }

  std::vector<int32_t> new_indices;  // Of each key.
  std::vector<int32_t> sizes;        // Of each rank's part.
  size_t size = 0;
};

}  // namespace mxrec
