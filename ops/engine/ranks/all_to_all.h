#pragma once

#include "engine/math/gradient_sum.h"
#include "engine/math/precision.h"
#include "engine/ranks/columns.h"

namespace mxrec {

// The keys of one group that the ranks requested from this one, in the order of the ranks.
struct RequestedKeys {
  // `sizes` has one entry for each rank. Throws unless they add up to `n`, and each of the
  // `inverse` indices is under `fetched`.
  RequestedKeys(const int32_t* inverse, size_t n, std::vector<int32_t> sizes, size_t fetched);

  const int32_t* inverse;  // Among the distinct keys that this rank fetched.
  std::vector<int32_t> sizes;
  size_t n;
};

// Throws unless `sizes` divide `n` keys among the ranks.
void CheckSizes(const std::vector<int32_t>& sizes, size_t n);

// Rows and gradients travel as two columns: the rows as `dtype`, and a KeyMask of the keys that
// have one. A rank's own are rounded as the others are, so it does not matter who owns a key.

// What this rank has fetched for one group. A row that was not found is zeros.
struct OwnedRows {
  RequestedKeys requested;
  Matrix values;
  const bool* found;
  DType dtype;
};

// This rank's own piece is not filled, since ReceiveRows puts it straight into the result.
std::vector<Column> RowColumns(const OwnedRows& owned, size_t rank);

struct ReceivedRows {
  Bytes values;  // float [n, dim], for the keys that this rank sent.
  Bytes found;   // bool [n].
};
ReceivedRows ReceiveRows(const OwnedRows& owned, const Gathered* columns);

// `sums` is [n, dim]. `indices` are distinct, and count through all the `sent` keys. Negative ones
// are padding. With no `sent`, every rank got every key.
std::vector<Column> GradientColumns(const int32_t* indices, size_t n, Bytes sums, size_t dim,
                                    DType dtype, const std::vector<int32_t>& sent, size_t ranks);

// What those columns add to the fetched keys: a gradient for each rank.
class ReceivedGradients {
 public:
  ReceivedGradients(const RequestedKeys& requested, const Gathered* columns, size_t dim,
                    DType dtype);
  ReceivedGradients(const ReceivedGradients&) = delete;

  const std::vector<LookupGradient>& by_rank() const { return gradients_; }
  // What their values are in.
  const std::vector<Bytes>& memory() const { return memory_; }

 private:
  std::vector<LookupGradient> gradients_;
  std::vector<std::vector<int32_t>> inverse_;  // Of the ranks that left some keys out.
  std::vector<Bytes> memory_;
};

}  // namespace mxrec
