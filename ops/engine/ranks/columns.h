#pragma once

#include <algorithm>
#include <cstdint>
#include <vector>

#include "engine/base/bytes.h"

namespace mxrec {

// Rows of one size, in a piece for each rank: what a rank sends in an exchange, or what it gets.
struct Column {
  struct Piece {
    size_t first;
    size_t rows;
  };

  Bytes bytes;
  size_t row_bytes = 0;
  std::vector<Piece> pieces;

  // The first `sizes[0]` rows are rank 0's, and so on.
  template <typename Size>
  static Column Split(Bytes bytes, size_t row_bytes, const Size* sizes, size_t ranks) {
    Column column{std::move(bytes), row_bytes, {}};
    for (size_t rank = 0, first = 0; rank < ranks; first += sizes[rank++]) {
      column.pieces.push_back({first, static_cast<size_t>(sizes[rank])});
    }
    return column;
  }
  // Every rank gets every row.
  static Column ToAll(Bytes bytes, size_t row_bytes, size_t rows, size_t ranks) {
    return {std::move(bytes), row_bytes, std::vector<Piece>(ranks, {0, rows})};
  }

  // Of a column whose last piece ends it.
  size_t rows() const { return pieces.back().first + pieces.back().rows; }
  Bytes piece(size_t rank) const { return bytes_of(pieces[rank]); }
  Bytes bytes_of(Piece range) const {
    return bytes.Slice(range.first * row_bytes, range.rows * row_bytes);
  }
};

// What the ranks sent to this one, in their order. Its own piece is left for the caller to fill.
struct Gathered : Column {
  size_t own_rank = 0;
  Bytes own;  // Where that piece is.

  Bytes from(size_t rank) const { return rank == own_rank ? own : piece(rank); }
  // `bytes`, with the own piece copied in.
  const Bytes& Join() const {
    std::copy_n(own.data.get(), own.size, piece(own_rank).data.get());
    return bytes;
  }
};

}  // namespace mxrec
