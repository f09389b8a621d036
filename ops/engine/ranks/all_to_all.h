#pragma once

#include "engine/math/gradient_sum.h"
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

// Two columns: the rows that each rank requested, and whether each was found. This rank's own
// pieces are not filled, since FillOwnRows puts them straight into the result.
std::vector<Column> RowColumns(const RequestedKeys& requested, Matrix values, const bool* found,
                               size_t rank);
void FillOwnRows(const RequestedKeys& requested, Matrix values, const bool* found,
                 const Gathered* columns);

// Two columns: indices among the keys that each rank got from this one, and their `sums` [n, dim].
// `indices` are distinct, and count through all the `sent` keys. Negative ones are padding. With no
// `sent`, every rank got every key.
std::vector<Column> GradientColumns(const int32_t* indices, size_t n, Bytes sums, size_t dim,
                                    const std::vector<int32_t>& sent, size_t ranks);
// What those two columns add to the fetched keys: a gradient for each rank, which points into them
// and into `inverse`.
std::vector<LookupGradient> GradientsByRank(const RequestedKeys& requested, const Gathered* columns,
                                            std::vector<int32_t>* inverse);

}  // namespace mxrec
