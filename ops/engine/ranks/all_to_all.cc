#include "engine/ranks/all_to_all.h"

#include <numeric>
#include <utility>

#include "engine/base/error.h"

namespace mxrec {
namespace {

void GatherPiece(const int32_t* inverse, size_t n, Matrix values, const bool* found,
                 const Bytes& rows, const Bytes& flags) {
  GatherRows(values, inverse, n, rows.as<float>());
  bool* out = flags.as<bool>();
  for (size_t i = 0; i < n; ++i) out[i] = found[inverse[i]];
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

std::vector<Column> RowColumns(const RequestedKeys& requested, Matrix values, const bool* found,
                               size_t rank) {
  std::vector<Column> columns;
  for (const size_t row_bytes : {values.dim * sizeof(float), sizeof(bool)}) {
    columns.push_back(Column::Split(Bytes::Allocate(requested.n * row_bytes), row_bytes,
                                    requested.sizes.data(), requested.sizes.size()));
  }
  const Column::Piece own = columns[0].pieces[rank];
  const size_t after = own.first + own.rows;
  for (const Column::Piece others : {Column::Piece{0, own.first}, {after, requested.n - after}}) {
    GatherPiece(requested.inverse + others.first, others.rows, values, found,
                columns[0].bytes_of(others), columns[1].bytes_of(others));
  }
  return columns;
}

void FillOwnRows(const RequestedKeys& requested, Matrix values, const bool* found,
                 const Gathered* columns) {
  const size_t rank = columns[0].own_rank;
  const size_t first =
      std::accumulate(requested.sizes.begin(), requested.sizes.begin() + rank, size_t{0});
  GatherPiece(requested.inverse + first, requested.sizes[rank], values, found,
              columns[0].piece(rank), columns[1].piece(rank));
}

std::vector<Column> GradientColumns(const int32_t* indices, size_t n, Bytes sums, size_t dim,
                                    const std::vector<int32_t>& sent, size_t ranks) {
  const size_t row_bytes = dim * sizeof(float);
  const Bytes ordered = Bytes::Allocate(n * sizeof(int32_t));
  int32_t* const first = ordered.as<int32_t>();
  if (n == 0 || (indices[0] >= 0 && std::is_sorted(indices, indices + n))) {
    std::copy_n(indices, n, first);
  } else {
    std::vector<int32_t> order;
    for (size_t i = 0; i < n; ++i) {
      if (indices[i] >= 0) order.push_back(static_cast<int32_t>(i));
    }
    std::sort(order.begin(), order.end(), [&](int a, int b) { return indices[a] < indices[b]; });
    const Bytes given = std::exchange(sums, Bytes::Allocate(order.size() * row_bytes));
    GatherRows({given.as<float>(), n, dim}, order.data(), order.size(), sums.as<float>());
    n = order.size();
    for (size_t i = 0; i < n; ++i) first[i] = indices[order[i]];
  }
  if (sent.empty()) {
    return {Column::ToAll(ordered, sizeof(int32_t), n, ranks),
            Column::ToAll(sums, row_bytes, n, ranks)};
  }
  std::vector<size_t> sizes;
  int32_t* next = first;
  for (int64_t rank = 0, start = 0; sizes.size() < ranks; start += sent[rank++]) {
    int32_t* const end = std::lower_bound(next, first + n, start + sent[rank]);
    sizes.push_back(end - next);
    for (; next != end; ++next) *next -= static_cast<int32_t>(start);
  }
  if (next != first + n) Fail(Code::kInvalidArgument, "A gradient names a key that was not sent.");
  return {Column::Split(ordered, sizeof(int32_t), sizes.data(), ranks),
          Column::Split(sums, row_bytes, sizes.data(), ranks)};
}

std::vector<LookupGradient> GradientsByRank(const RequestedKeys& requested, const Gathered* columns,
                                            std::vector<int32_t>* inverse) {
  std::vector<LookupGradient> gradients;
  inverse->resize(columns[0].rows());
  for (size_t rank = 0, start = 0; rank < requested.sizes.size();
       start += requested.sizes[rank++]) {
    const Column::Piece piece = columns[0].pieces[rank];
    const int32_t* indices = columns[0].from(rank).as<int32_t>();
    CheckIndices(indices, piece.rows, requested.sizes[rank],
                 "Among another rank's keys, the index");
    int32_t* out = inverse->data() + piece.first;
    for (size_t i = 0; i < piece.rows; ++i) out[i] = requested.inverse[start + indices[i]];
    gradients.push_back({{piece.rows, out}, columns[1].from(rank).as<float>()});
  }
  return gradients;
}

}  // namespace mxrec
