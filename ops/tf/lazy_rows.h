#pragma once

#include <memory>
#include <optional>
#include <vector>

#include "engine/math/segments.h"
#include "engine/table/fetched_rows.h"
#include "tf/kernel.h"

namespace mxrec::tf {

// Rows that an op has not written out, because the ops that take them can do without. In the graph
// they are a float tensor of rank 1, where real rows have rank 2. It names this object, and keeps
// it alive until TensorFlow has run every op that takes it. MxRecWriteOut gives the real rows.
struct LazyRows {
  std::shared_ptr<FetchedRows> fetched;  // Either a batch's unique rows,
  std::optional<Segments> sums;          // or a group's gradients, sorted by key,
  std::vector<Tensor> gradients;         // which point into these,
  std::vector<Bytes> received = {};      // or into these, from the ranks.
};

void OutputLazy(Context& context, int index, LazyRows rows);

// Null for real rows.
std::shared_ptr<LazyRows> LazyIn(const Tensor& tensor);

// Calls `use(matrix)` on a group's unique rows, which may be lazy.
template <typename Use>
void WithUniqueRows(const Tensor& values, const Use& use) {
  const std::shared_ptr<LazyRows> lazy = LazyIn(values);
  if (lazy != nullptr && lazy->fetched) return lazy->fetched->Read(use);
  use(values.matrix());
}

}  // namespace mxrec::tf
