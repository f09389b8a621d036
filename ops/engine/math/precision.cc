#include "engine/math/precision.h"

#include <algorithm>
#include <cmath>

#include "engine/math/simd.h"

namespace mxrec {
namespace {

// Stores `bits` after adding 16 bits of `noise` just below the last place that is kept.
template <typename Set, DType kDType, typename Bits = typename Set::Bits>
MXREC_INLINE inline void AddAndTruncate(const Bits& bits, const Bits& noise, std::byte* out) {
  using Floats = typename Set::Floats;
  using Signed = typename Set::Signed;
  const Bits size = bits & 0x7fffffffu;
  const auto is_nan = (Bits)((Signed)(0x7f800000u - size) >> 31);
  if constexpr (kDType == DType::kBfloat16) {
    Set::StoreBfloat16((bits + (noise & ~is_nan)) | (is_nan & 0x400000u), out);
  } else {
    // Below the least normal value the spacing stays what it is just above it. So go there and
    // back.
    constexpr uint32_t kLeastNormal = 0x38800000;
    const auto offset = (Floats)((Bits)((Signed)(size - kLeastNormal) >> 31) & kLeastNormal);
    const Bits rounded = ((Bits)((Floats)size + offset) + (noise >> 3 & ~is_nan)) & ~0x1fffu;
    Set::StoreFloat16((Bits)((Floats)rounded - offset) | (bits ^ size), out);
  }
}

template <DType kDType>
struct WidenOneRow {
  template <typename Set>
  MXREC_INLINE static void Run(const std::byte* row, size_t dim, float* out) {
    simd::WidenRow<Set, kDType>(row, dim, out);
  }
};

template <DType kDType>
struct NarrowOneRow {
  template <typename Set>
  MXREC_INLINE static void Run(const float* values, size_t dim, std::byte* row) {
    simd::ForEachVector<Set>(dim, [&](auto set, size_t column) MXREC_INLINE {
      typename decltype(set)::Bits bits;
      std::memcpy(&bits, values + column, sizeof bits);
      if constexpr (kDType == DType::kFloat16) {
        set.StoreFloat16(bits, row + 2 * column);
      } else {
        AddAndTruncate<decltype(set), kDType>(bits, 0x7fffu + (bits >> 16 & 1u), row + 2 * column);
      }
    });
    if (dim % 2 != 0) std::memset(row + 2 * dim, 0, 2);
  }
};

template <DType kDType>
struct RoundOneRow {
  template <typename Set>
  MXREC_INLINE static void Run(const float* values, size_t dim, uint32_t row_noise,
                               std::byte* row) {
    simd::ForEachVector<Set>(dim, [&](auto set, size_t column) MXREC_INLINE {
      static constexpr uint32_t kLaneNumbers[] = {0, 1, 2,  3,  4,  5,  6,  7,
                                                  8, 9, 10, 11, 12, 13, 14, 15};
      typename decltype(set)::Bits bits, noise;
      std::memcpy(&bits, values + column, sizeof bits);
      std::memcpy(&noise, kLaneNumbers, sizeof noise);
      noise += static_cast<uint32_t>(column);
      ToColumnNoise(row_noise, noise);
      AddAndTruncate<decltype(set), kDType>(bits, noise, row + 2 * column);
    });
  }
};

template <template <DType> typename Kernel>
auto For16Bits(DType dtype) {
  return dtype == DType::kBfloat16 ? simd::Compiled<Kernel<DType::kBfloat16>>()
                                   : simd::Compiled<Kernel<DType::kFloat16>>();
}

}  // namespace

void Widen(DType dtype, const std::byte* rows, size_t n, size_t dim, float* out) {
  const size_t bytes = RowBytes(dtype, dim);
  if (dtype == DType::kFloat32) {
    std::copy_n(rows, n * bytes, AsBytes(out));
    return;
  }
  const auto widen = For16Bits<WidenOneRow>(dtype);
  for (size_t i = 0; i < n; ++i) widen(rows + i * bytes, dim, out + i * dim);
}

void Narrow(DType dtype, const float* values, size_t n, size_t dim, std::byte* out) {
  const size_t bytes = RowBytes(dtype, dim);
  if (dtype == DType::kFloat32) {
    std::copy_n(AsBytes(values), n * bytes, out);
    return;
  }
  const auto narrow = For16Bits<NarrowOneRow>(dtype);
  for (size_t i = 0; i < n; ++i) narrow(values + i * dim, dim, out + i * bytes);
}

const float* FirstOverflow(DType dtype, const float* values, size_t n) {
  if (dtype == DType::kFloat32) return nullptr;
  const float least = dtype == DType::kFloat16 ? 65520.0f : 0x1.ffp127f;
  const float* found = std::find_if(
      values, values + n, [&](float x) { return std::fabs(x) >= least && std::isfinite(x); });
  return found != values + n ? found : nullptr;
}

RowCodec RowCodec::Of(DType dtype) {
  return {For16Bits<WidenOneRow>(dtype), For16Bits<RoundOneRow>(dtype)};
}

}  // namespace mxrec
