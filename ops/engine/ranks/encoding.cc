#include "engine/ranks/encoding.h"

#include <cmath>
#include <cstring>

#include "engine/base/error.h"
#include "engine/ranks/packing.h"

namespace mxrec {
namespace {

constexpr float kLargestBfloat16 = 0x1.fep127f;

[[noreturn]] void FailAsMalformed(const char* what) {
  Fail(Code::kDataLoss, "Another rank sent malformed ", what,
       ". Run the same release on every rank.");
}

template <typename T>
size_t LeastWidth(const T* values, size_t n) {
  const auto bits_of = [](T value) { return static_cast<uint64_t>(value < 0 ? ~value : value); };
  // Hashed keys show at once that they need every byte.
  if (n != 0 && bits_of(values[0]) >> 31 != 0) return 8;
  uint64_t bits = 0;
  for (size_t i = 0; i < n; ++i) bits |= bits_of(values[i]);
  return bits >> 7 == 0 ? 1 : bits >> 15 == 0 ? 2 : bits >> 31 == 0 ? 4 : 8;
}

// Neither side need be aligned.
template <typename From, typename To>
void CastIntegers(const char* __restrict from, size_t n, char* __restrict to) {
  for (size_t i = 0; i < n; ++i) {
    From given;
    std::memcpy(&given, from + i * sizeof(From), sizeof(From));
    const auto cast = static_cast<To>(given);
    std::memcpy(to + i * sizeof(To), &cast, sizeof(To));
  }
}

template <typename Use>
void WithIntegerOf(size_t width, Use use) {
  if (width == 1) return use(int8_t{});
  if (width == 2) return use(int16_t{});
  if (width == 4) return use(int32_t{});
  use(int64_t{});
}

// A piece that is not empty ends in its width.
size_t WidthOf(const Bytes& piece) {
  const size_t width = piece.size == 0 ? 1 : piece.as<uint8_t>()[piece.size - 1];
  if (width == 0 || width > 8 || (width & (width - 1)) != 0) FailAsMalformed("keys or counts");
  return width;
}

}  // namespace

Column ColumnOfPieces(const std::vector<std::string>& pieces) {
  const auto joined = std::make_shared<std::string>();
  std::vector<size_t> sizes;
  for (const std::string& piece : pieces) {
    *joined += piece;
    sizes.push_back(piece.size());
  }
  return Column::Split(Bytes::Lent(joined->data(), joined->size(), joined), 1, sizes.data(),
                       sizes.size());
}

template <typename T>
Column Compacted(const Column& values, size_t own_rank) {
  Column out{Bytes::Allocate(values.rows() * sizeof(T) + values.pieces.size()), 1, {}};
  Column::Piece source{0, 0}, written{0, 0};
  for (size_t rank = 0; rank < values.pieces.size(); ++rank) {
    const Column::Piece piece = values.pieces[rank];
    if (rank == own_rank || piece.rows == 0) {
      out.pieces.push_back({0, 0});
      continue;
    }
    if (piece.first != source.first || piece.rows != source.rows) {  // Else all ranks share it.
      const T* first = values.bytes.as<T>() + piece.first;
      const size_t width = LeastWidth(first, piece.rows);
      source = piece;
      written = {written.first + written.rows, piece.rows * width + 1};
      char* to = out.bytes.data.get() + written.first;
      WithIntegerOf(width, [&](auto narrow) {
        CastIntegers<T, decltype(narrow)>(reinterpret_cast<const char*>(first), piece.rows, to);
      });
      to[written.rows - 1] = static_cast<char>(width);
    }
    out.pieces.push_back(written);
  }
  return out;
}

template <typename T>
Column Restored(const Gathered& compacted, const Bytes& own) {
  std::vector<size_t> sizes;
  for (size_t rank = 0; rank < compacted.pieces.size(); ++rank) {
    const Bytes piece = compacted.piece(rank);
    sizes.push_back(piece.size == 0 ? 0 : (piece.size - 1) / WidthOf(piece));
  }
  sizes[compacted.own_rank] = own.size / sizeof(T);
  Column out = Column::Split({}, sizeof(T), sizes.data(), sizes.size());
  out.bytes = Bytes::Allocate(out.rows() * sizeof(T));
  for (size_t rank = 0; rank < sizes.size(); ++rank) {
    const bool is_own = rank == compacted.own_rank;
    const Bytes piece = is_own ? own : compacted.piece(rank);
    WithIntegerOf(is_own ? sizeof(T) : WidthOf(piece), [&](auto narrow) {
      CastIntegers<decltype(narrow), T>(piece.data.get(), sizes[rank], out.piece(rank).data.get());
    });
  }
  return out;
}

template Column Compacted<int32_t>(const Column&, size_t);
template Column Compacted<int64_t>(const Column&, size_t);
template Column Restored<int32_t>(const Gathered&, const Bytes&);
template Column Restored<int64_t>(const Gathered&, const Bytes&);

std::string KeyMask::Encode(const int32_t* indices, size_t selected, size_t n) {
  std::string mask;
  if (selected == n) return mask;
  Pack(mask, n);
  const size_t front = mask.size();
  mask.resize(front + (n + 7) / 8);
  for (size_t i = 0; i < selected; ++i) mask[front + indices[i] / 8] |= 1 << indices[i] % 8;
  return mask;
}

KeyMask::KeyMask(const Bytes& mask, size_t selected) : n(selected), selected(selected) {
  if (mask.size == 0) return;
  Unpacker fields({mask.as<char>(), mask.size});
  n = fields.Number();
  if (n > INT32_MAX) FailAsMalformed("flags");
  const std::string_view bits = fields.Take((n + 7) / 8);
  indices.resize(n);
  size_t count = 0;
  for (size_t i = 0; i < n; ++i) {
    indices[count] = static_cast<int32_t>(i);
    count += bits[i / 8] >> i % 8 & 1;
  }
  if (count != selected) FailAsMalformed("flags");
  indices.resize(count);
}

DType DTypeOf(int32_t number) {
  if (number < 0 || number > static_cast<int32_t>(DType::kFloat16)) {
    Fail(Code::kInvalidArgument, "No dtype has the number ", number, ".");
  }
  return static_cast<DType>(number);
}

void NarrowFinite(DType dtype, const float* values, size_t n, size_t dim, std::byte* out) {
  const float* overflow = FirstOverflow(dtype, values, n * dim);
  if (overflow == nullptr) return Narrow(dtype, values, n, dim, out);
  if (dtype != DType::kBfloat16) {
    Fail(Code::kInvalidArgument, *overflow, " is too large to be sent as ", NameOf(dtype), ".");
  }
  std::vector<float> clamped(values, values + n * dim);
  for (float& value : clamped) {
    if (std::isfinite(value)) value = std::clamp(value, -kLargestBfloat16, kLargestBfloat16);
  }
  Narrow(dtype, clamped.data(), n, dim, out);
}

}  // namespace mxrec
