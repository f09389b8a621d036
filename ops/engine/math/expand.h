#pragma once

#include <cstddef>
#include <cstdint>

#include "engine/math/precision.h"

namespace mxrec {

// A row-major matrix that someone else owns.
struct Matrix {
  const float* data;
  size_t rows;
  size_t dim;
  DType dtype = DType::kFloat32;  // If it is another, `data` are the rows' words.
  // If not null, row i is row `order[i]` of `data`, or zeros where that is negative.
  const int32_t* order = nullptr;

  size_t words() const { return RowWords(dtype, dim); }
  // Of `data`.
  const float* row(size_t index) const { return data + index * words(); }
};

// One lookup's keys, as indices into its group's unique keys.
struct Occurrences {
  size_t n;
  const int32_t* inverse_indices;
  const int32_t* bags = nullptr;   // The result's row for each key. Null if each has its own.
  const float* weights = nullptr;  // Null for all ones.
};

// Throws unless each index is in [0, end). The functions below trust theirs.
void CheckIndices(const int32_t* indices, size_t n, size_t end, const char* what);

// Fills `out` [n, dim] with the chosen rows. If `from` has no order, an index may be negative: it
// gives zeros, and false in `found`.
void GatherRows(Matrix from, const int32_t* indices, size_t n, float* out, bool* found = nullptr);

// Fills `out` [rows, dim] from a matrix that has an order.
inline void CopyAllRows(Matrix from, float* out) {
  GatherRows({from.data, 0, from.dim, from.dtype}, from.order, from.rows, out);
}

// Fills `out` [bags, dim] with each bag's weighted sum, added in the order of its keys.
void PoolRows(Matrix from, Occurrences keys, size_t bags, float* out);

// The gradient of PoolRows with respect to the weights: fills `out` [keys.n]. Both matrices are
// float32, with no order.
void PoolWeightGradient(Matrix from, Occurrences keys, Matrix gradient, float* out);

}  // namespace mxrec
