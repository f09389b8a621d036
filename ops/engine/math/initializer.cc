#include "engine/math/initializer.h"

#include <algorithm>
#include <cmath>

#include "engine/math/vector.h"

namespace mxrec {
namespace {

constexpr float kSqrt2 = 1.41421356f;
constexpr float kMassWithinTwoDeviations = 0.954499736f;

MXREC_INLINE inline uint32_t Mix32(uint32_t x) {
  x = (x ^ (x >> 16)) * 0x7feb352dU;
  x = (x ^ (x >> 15)) * 0x846ca68bU;
  return x ^ (x >> 16);
}

// Uniform on (-1, 1), and symmetric.
MXREC_INLINE inline float Uniform(uint64_t hash, size_t column) {
  const uint32_t first =
      Mix32(static_cast<uint32_t>(hash) + static_cast<uint32_t>(column) * 0x9e3779b9U);
  const uint32_t bits = Mix32(first ^ static_cast<uint32_t>(hash >> 32));
  return static_cast<float>(static_cast<int32_t>(bits) >> 7 | 1) * 0x1p-24f;
}

// In place of libm's logarithm, whose last bit differs between machines, and which is not
// vectorized.
MXREC_INLINE inline float Log(float x) {
  int32_t bits;
  std::memcpy(&bits, &x, sizeof(bits));
  const int32_t exponent = (bits - 0x3f3504f3) >> 23;  // Leaves a mantissa in [1/√2, √2).
  bits -= exponent * (1 << 23);
  std::memcpy(&x, &bits, sizeof(x));
  const float s = (x - 1) / (x + 1), t = s * s;
  return static_cast<float>(exponent) * 0.693147181f +
         s * (2.0f + t * (2.0f / 3 + t * (2.0f / 5 + t * (2.0f / 7))));
}

template <typename... Rest>
MXREC_INLINE inline float Polynomial(float x, float constant, Rest... rest) {
  if constexpr (sizeof...(rest) == 0) {
    return constant;
  } else {
    return constant + x * Polynomial(x, rest...);
  }
}

// The normal quantile of (1 + u) / 2. The coefficients are Mike Giles's, for single-precision
// erfinv.
template <bool kTails>
MXREC_INLINE inline float Quantile(float u) {
  const float w = -Log((1 - u) * (1 + u));
  float ratio = Polynomial(w - 2.5f, 1.50140941f, 0.246640727f, -0.00417768164f, -0.00125372503f,
                           0.00021858087f, -4.39150654e-06f, -3.5233877e-06f, 3.43273939e-07f,
                           2.81022636e-08f);
  if constexpr (kTails) {
    const float tail = Polynomial(std::sqrt(std::fabs(w)) - 3, 2.83297682f, 1.00167406f,
                                  0.00943887047f, -0.0076224613f, 0.00573950773f, -0.00367342844f,
                                  0.00134934322f, 0.000100950558f, -0.000200214257f);
    ratio = w < 5 ? ratio : tail;
  }
  return kSqrt2 * ratio * u;
}

MXREC_VECTORIZED void FillRandom(const InitializerOptions& options, uint64_t hash, size_t dim,
                                 float* row) {
  const float center = options.center, spread = options.spread;
  const auto fill = [&](auto shape) MXREC_INLINE {
    ForEachColumn(
        dim, [&](size_t c) MXREC_INLINE { row[c] = center + spread * shape(Uniform(hash, c)); });
  };
  if (options.distribution == Distribution::kUniform) {
    fill([](float u) MXREC_INLINE { return u; });
  } else if (options.distribution == Distribution::kNormal) {
    fill([](float u) MXREC_INLINE { return Quantile<true>(u); });
  } else {
    fill([](float u) MXREC_INLINE { return Quantile<false>(u * kMassWithinTwoDeviations); });
  }
}

}  // namespace

Initializer::Initializer(const TableOptions& options, uint64_t seed)
    : options_(options.initializer), dim_(options.dim), salt_(Mix64(seed + 0x9e3779b97f4a7c15ULL)) {
  for (unsigned char letter : options.name) salt_ = Mix64(salt_ + letter);
}

void Initializer::Fill(Key key, float* row) const {
  if (options_.distribution != Distribution::kConstant) {
    FillRandom(options_, Mix64(Mix64(static_cast<uint64_t>(key)) ^ salt_), dim_, row);
  } else if (options_.constant_row.empty()) {
    std::fill_n(row, dim_, options_.center);
  } else {
    CopyRow(row, options_.constant_row.data(), dim_);
  }
}

}  // namespace mxrec
