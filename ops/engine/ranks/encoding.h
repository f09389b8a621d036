#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "engine/math/precision.h"
#include "engine/ranks/columns.h"

namespace mxrec {

// How a step's integers, flags and rows are made small for the network.

// A column of bytes, from a piece for each rank.
Column ColumnOfPieces(const std::vector<std::string>& pieces);

// Each piece of a column of T has its values in 1, 2, 4 or 8 bytes each: the fewest that hold all
// of them. The piece of `own_rank` is left empty. T is int32_t or int64_t.
template <typename T>
Column Compacted(const Column& values, size_t own_rank);
// The ranks' values again, joined, with `own` as this rank's piece.
template <typename T>
Column Restored(const Gathered& compacted, const Bytes& own);

// Which of `n` keys have a row in a piece: a bit for each. As a rule all do, which takes no bytes.
struct KeyMask {
  // `indices` ascend, and are under `n`.
  static std::string Encode(const int32_t* indices, size_t selected, size_t n);
  // Throws unless the mask selects `selected` keys.
  KeyMask(const Bytes& mask, size_t selected);

  bool is_whole() const { return selected == n; }

  size_t n, selected;
  std::vector<int32_t> indices;  // Not filled if it is whole.
};

// Throws unless it is a DType's number.
DType DTypeOf(int32_t number);
// As Narrow, but a finite value that would round to infinity becomes the largest of its sign. That
// is within bfloat16's rounding error. float16 carries only values that it holds exactly.
void NarrowFinite(DType dtype, const float* values, size_t n, size_t dim, std::byte* out);

}  // namespace mxrec
