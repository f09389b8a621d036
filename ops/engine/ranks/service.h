#pragma once

#include <vector>

#include "engine/table/table.h"

namespace mxrec {

// What the relaxed sync modes do to a table outside any session. Each call holds the table's lock
// throughout, and ends the current step. Keys are distinct, and may be more than the cache holds.
// The cache is in host memory, and bound.

// Whether the table has been given its cache since it was last emptied or restored.
bool IsBound(Table& table);

// What one rank has seen of some keys. `counts` is read only if the table keeps a history.
struct KeyCounts {
  const Key* keys;
  const int32_t* counts;
  size_t n;
  int64_t time;
};

// Counts and admits the keys, and fills `values` [n, dim] and `found` [n].
void Pull(Table& table, const KeyCounts& seen, float* values, bool* found);

// Applies `gradients` [n, dim] to those of the keys that have a row. `fields` are the indices of
// the weights, and then of the optimizer's slots.
void Push(Table& table, const OptimizerSpec& optimizer, const std::vector<size_t>& fields,
          const Key* keys, const float* gradients, size_t n);

// Counts and admits the keys, and adds `differences` [n, dim] to their rows.
void AddDifferences(Table& table, const KeyCounts& seen, const float* differences);

}  // namespace mxrec
