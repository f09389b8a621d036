#include "engine/ranks/all_to_all.h"

#include <cstring>
#include <numeric>
#include <utility>

#include "engine/base/error.h"
#include "engine/math/vector.h"
#include "engine/ranks/encoding.h"

namespace mxrec {
namespace {

// So many floats pass through the first-level cache on their way to 16 bits.
constexpr size_t kNarrowedAtOnce = 4096;

void GatherAs(DType dtype, Matrix from, const int32_t* indices, size_t n, std::byte* out) {
  if (dtype == DType::kFloat32) return GatherRows(from, indices, n, AsFloats(out));
  const size_t most = kNarrowedAtOnce / from.dim + 1;
  std::vector<float> rows(std::min(n, most) * from.dim);
  for (size_t done = 0; done < n; done += most) {
    const size_t count = std::min(most, n - done);
    GatherRows(from, indices + done, count, rows.data());
    NarrowFinite(dtype, rows.data(), count, from.dim, out + done * RowBytes(dtype, from.dim));
  }
}

bool AllFound(const OwnedRows& owned) {
  return owned.values.rows == 0 || std::memchr(owned.found, 0, owned.values.rows) == nullptr;
}

void GatherOwnRows(const OwnedRows& owned, size_t rank, float* values, bool* found) {
  const std::vector<int32_t>& sizes = owned.requested.sizes;
  const int32_t* inverse =
      owned.requested.inverse + std::accumulate(sizes.begin(), sizes.begin() + rank, size_t{0});
  const size_t n = sizes[rank], dim = owned.values.dim;
  std::fill_n(found, n, true);
  if (!AllFound(owned)) {
    for (size_t i = 0; i < n; ++i) found[i] = owned.found[inverse[i]];
  }
  if (owned.dtype == DType::kFloat32 || owned.dtype == owned.values.dtype)
    return GatherRows(owned.values, inverse, n, values);
  const Bytes narrow = Bytes::Allocate(n * RowBytes(owned.dtype, dim));
  GatherAs(owned.dtype, owned.values, inverse, n, narrow.as<std::byte>());
  Widen(owned.dtype, narrow.as<std::byte>(), n, dim, values);
}

// Moves the selected rows from the front of `values` to their places, with zeros between.
void SpreadRows(const KeyMask& selection, size_t dim, float* values, bool* found) {
  std::fill_n(found, selection.n, selection.is_whole());
  if (selection.is_whole()) return;
  size_t end = selection.n;
  for (size_t i = selection.selected; i-- > 0;) {
    const size_t place = selection.indices[i];
    if (place != i) std::copy_n(values + i * dim, dim, values + place * dim);
    std::fill(values + (place + 1) * dim, values + end * dim, 0.0f);
    found[place] = true;
    end = place;
  }
  std::fill_n(values, end * dim, 0.0f);
}

MXREC_VECTORIZED bool CountsFromZero(const int32_t* indices, size_t n) {
  int32_t differing = 0;
  for (size_t i = 0; i < n; ++i) differing |= indices[i] ^ static_cast<int32_t>(i);
  return differing == 0;
}

// Drops the padding, and puts the rest of `sums` in the order of their indices, which it gives.
std::vector<int32_t> Ordered(const int32_t* indices, size_t n, size_t dim, Bytes& sums) {
  if (n == 0 || (indices[0] >= 0 && std::is_sorted(indices, indices + n))) {
    return {indices, indices + n};
  }
  std::vector<int32_t> order;
  for (size_t i = 0; i < n; ++i) {
    if (indices[i] >= 0) order.push_back(static_cast<int32_t>(i));
  }
  std::sort(order.begin(), order.end(), [&](int a, int b) { return indices[a] < indices[b]; });
  const Bytes given = std::exchange(sums, Bytes::Allocate(order.size() * dim * sizeof(float)));
  GatherRows({given.as<float>(), n, dim}, order.data(), order.size(), sums.as<float>());
  for (int32_t& each : order) each = indices[each];
  return order;
}

// The masks of the ranks' keys that are among the ascending `indices`, and how many each selects.
std::vector<std::string> MasksByRank(std::vector<int32_t> indices, const std::vector<int32_t>& sent,
                                     std::vector<size_t>& sizes) {
  std::vector<std::string> masks;
  int32_t *next = indices.data(), *const last = next + indices.size();
  for (int64_t rank = 0, start = 0; masks.size() < sent.size(); start += sent[rank++]) {
    int32_t* const end = std::lower_bound(next, last, start + sent[rank]);
    for (int32_t* index = next; index != end; ++index) *index -= static_cast<int32_t>(start);
    sizes[rank] = end - next;
    masks.push_back(KeyMask::Encode(next, end - next, sent[rank]));
    next = end;
  }
  if (next != last) Fail(Code::kInvalidArgument, "A gradient names a key that was not sent.");
  return masks;
}

}  // namespace

void CheckSizes(const std::vector<int32_t>& sizes, size_t n) {
  const int64_t total = std::accumulate(sizes.begin(), sizes.end(), int64_t{0});
  if (total != static_cast<int64_t>(n) || *std::min_element(sizes.begin(), sizes.end()) < 0) {
    Fail(Code::kInvalidArgument, "The ranks' shares of ", n, " keys add up to ", total, ".");
  }
}

RequestedKeys::RequestedKeys(const int32_t* inverse, size_t n, std::vector<int32_t> sizes,
                             size_t fetched)
    : inverse(inverse), sizes(std::move(sizes)), n(n) {
  CheckSizes(this->sizes, n);
  CheckIndices(inverse, n, fetched, "A key's inverse index");
}

std::vector<Column> RowColumns(const OwnedRows& owned, size_t rank) {
  const std::vector<int32_t>& sizes = owned.requested.sizes;
  const size_t row_bytes = RowBytes(owned.dtype, owned.values.dim);
  const bool all_found = AllFound(owned);
  Column rows{Bytes::Allocate(owned.requested.n * row_bytes), row_bytes, {}};
  std::vector<std::string> masks(sizes.size());
  std::vector<int32_t> places, sources;
  for (size_t peer = 0, first = 0; peer < sizes.size(); first += sizes[peer++]) {
    const int32_t* inverse = owned.requested.inverse + first;
    size_t n = sizes[peer];
    if (!all_found && peer != rank) {
      places.resize(n);
      sources.resize(n);
      size_t count = 0;
      for (size_t i = 0; i < n; ++i) {
        places[count] = static_cast<int32_t>(i);
        sources[count] = inverse[i];
        count += owned.found[inverse[i]];
      }
      masks[peer] = KeyMask::Encode(places.data(), count, n);
      inverse = sources.data();
      n = count;
    }
    rows.pieces.push_back({first, n});
    if (peer == rank) continue;
    GatherAs(owned.dtype, owned.values, inverse, n, rows.piece(peer).as<std::byte>());
  }
  return {std::move(rows), ColumnOfPieces(masks)};
}

ReceivedRows ReceiveRows(const OwnedRows& owned, const Gathered* columns) {
  const Gathered& rows = columns[0];
  const size_t dim = owned.values.dim;
  std::vector<KeyMask> selections;
  size_t n = 0;
  for (size_t rank = 0; rank < rows.pieces.size(); ++rank) {
    n += selections.emplace_back(columns[1].from(rank), rows.pieces[rank].rows).n;
  }
  const bool is_in_place = owned.dtype == DType::kFloat32 && n == rows.rows();
  const ReceivedRows out{is_in_place ? rows.bytes : Bytes::Allocate(n * dim * sizeof(float)),
                         Bytes::Allocate(n)};
  for (size_t rank = 0, first = 0; rank < selections.size(); first += selections[rank++].n) {
    float* values = out.values.as<float>() + first * dim;
    bool* found = out.found.as<bool>() + first;
    if (rank == rows.own_rank) {
      GatherOwnRows(owned, rank, values, found);
      continue;
    }
    const size_t arrived = rows.pieces[rank].rows;
    if (!is_in_place) Widen(owned.dtype, rows.piece(rank).as<std::byte>(), arrived, dim, values);
    SpreadRows(selections[rank], dim, values, found);
  }
  return out;
}

std::vector<Column> GradientColumns(const int32_t* indices, size_t n, Bytes sums, size_t dim,
                                    DType dtype, const std::vector<int32_t>& sent, size_t ranks) {
  std::vector<size_t> sizes(sent.begin(), sent.end());
  std::vector<std::string> masks(ranks);
  const size_t keys = std::accumulate(sizes.begin(), sizes.end(), size_t{0});
  if ((!sent.empty() && n != keys) || !CountsFromZero(indices, n)) {
    std::vector<int32_t> ordered = Ordered(indices, n, dim, sums);
    n = ordered.size();
    if (!sent.empty()) {
      masks = MasksByRank(std::move(ordered), sent, sizes);
    } else if (n != 0) {
      masks.assign(ranks, KeyMask::Encode(ordered.data(), n, size_t{1} + ordered.back()));
    }
  }
  const size_t row_bytes = RowBytes(dtype, dim);
  if (dtype != DType::kFloat32) {
    const Bytes given = std::exchange(sums, Bytes::Allocate(n * row_bytes));
    NarrowFinite(dtype, given.as<float>(), n, dim, sums.as<std::byte>());
  }
  return {sent.empty() ? Column::ToAll(sums, row_bytes, n, ranks)
                       : Column::Split(sums, row_bytes, sizes.data(), ranks),
          ColumnOfPieces(masks)};
}

ReceivedGradients::ReceivedGradients(const RequestedKeys& requested, const Gathered* columns,
                                     size_t dim, DType dtype) {
  const Gathered& sums = columns[0];
  memory_ = {sums.bytes, sums.own};
  if (dtype != DType::kFloat32) memory_ = {Bytes::Allocate(sums.rows() * dim * sizeof(float))};
  const std::vector<int32_t>& sizes = requested.sizes;
  for (size_t rank = 0, start = 0; rank < sizes.size(); start += sizes[rank++]) {
    const Column::Piece piece = sums.pieces[rank];
    KeyMask selection(columns[1].from(rank), piece.rows);
    if (selection.n > static_cast<size_t>(sizes[rank])) {
      Fail(Code::kInvalidArgument, "Rank ", rank, " sent gradients for keys that it never sent.");
    }
    const int32_t* inverse = requested.inverse + start;
    if (!selection.is_whole()) {
      for (int32_t& index : selection.indices) index = inverse[index];
      inverse = inverse_.emplace_back(std::move(selection.indices)).data();
    }
    float* values = sums.from(rank).as<float>();
    if (dtype != DType::kFloat32) {
      values = memory_[0].as<float>() + piece.first * dim;
      Widen(dtype, sums.from(rank).as<std::byte>(), piece.rows, dim, values);
    }
    gradients_.push_back({{piece.rows, inverse}, values});
  }
}

}  // namespace mxrec
