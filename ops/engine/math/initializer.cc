#include "engine/math/initializer.h"

#include <algorithm>
#include <cmath>

#include "engine/math/vector.h"

namespace mxrec {
namespace {

constexpr size_t kBlockFloats = 512;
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

// Turns each u into the normal quantile of (1 + scale·u) / 2. The coefficients are Mike Giles's,
// for single-precision erfinv. Short loops let the CPU overlap their turns, which one long one does
// not.
MXREC_INLINE inline void ToQuantiles(float* values, size_t n, float scale) {
  float logs[kBlockFloats], ratios[kBlockFloats];
  ForEachColumn(n, [&](size_t i) MXREC_INLINE {
    const float u = values[i] *= scale;
    logs[i] = -Log((1 - u) * (1 + u));
  });
  ForEachColumn(n, [&](size_t i) MXREC_INLINE {
    ratios[i] = Polynomial(logs[i] - 2.5f, 1.50140941f, 0.246640727f, -0.00417768164f,
                           -0.00125372503f, 0.00021858087f, -4.39150654e-06f, -3.5233877e-06f,
                           3.43273939e-07f, 2.81022636e-08f);
  });
  // One value in 300 is in the tails.
  for (size_t begin = 0; begin < n; begin += kLineFloats) {
    const size_t end = std::min(n, begin + kLineFloats);
    int tails = 0;
    for (size_t i = begin; i < end; ++i) tails |= logs[i] >= 5;
    for (size_t i = begin; tails && i < end; ++i) {
      if (logs[i] < 5) continue;
      ratios[i] = Polynomial(std::sqrt(logs[i]) - 3, 2.83297682f, 1.00167406f, 0.00943887047f,
                             -0.0076224613f, 0.00573950773f, -0.00367342844f, 0.00134934322f,
                             0.000100950558f, -0.000200214257f);
    }
  }
  ForEachColumn(n, [&](size_t i) MXREC_INLINE { values[i] = kSqrt2 * ratios[i] * values[i]; });
}

// Fills `width` columns, from `first` on, of `n` rows: at most kBlockFloats values.
MXREC_VECTORIZED void FillBlock(const InitializerConfig& config, uint64_t salt, const Key* keys,
                                float* const* rows, size_t n, size_t first, size_t width) {
  float block[kBlockFloats];
  for (size_t i = 0; i < n; ++i) {
    const uint64_t hash = Mix64(Mix64(static_cast<uint64_t>(keys[i])) ^ salt);
    float* values = block + i * width;
    ForEachColumn(width, [&](size_t c) MXREC_INLINE { values[c] = Uniform(hash, first + c); });
  }
  if (config.distribution != Distribution::kUniform) {
    const bool is_whole = config.distribution == Distribution::kNormal;
    ToQuantiles(block, n * width, is_whole ? 1.0f : kMassWithinTwoDeviations);
  }
  const float center = config.center, spread = config.spread;
  for (size_t i = 0; i < n; ++i) {
    float *row = rows[i] + first, *values = block + i * width;
    ForEachColumn(width, [&](size_t c) MXREC_INLINE { row[c] = center + spread * values[c]; });
  }
}

// Keys are taken in runs of as many as the sample has rows, and those of one run get different
// rows.
void FillFromSample(const InitializerConfig& config, uint64_t salt, Key key, float* row,
                    size_t dim) {
  const uint64_t rows = config.sample.size() / dim, number = static_cast<uint64_t>(key);
  const uint64_t run = number / rows, shift = run == 0 ? 0 : Mix64(Mix64(run) ^ salt) % rows;
  CopyRow(row, &config.sample[(number % rows + shift) % rows * dim], dim);
  if (run == 0 || config.sampling == Sampling::kRows) return;
  const uint64_t hash = Mix64(Mix64(number) ^ salt);
  for (size_t c = 0; c < dim; ++c) {
    const uint64_t bits = Mix64(hash + (c + 1) * 0x9e3779b97f4a7c15ULL);
    if (config.sampling == Sampling::kColumns) {
      row[c] = config.sample[bits % rows * dim + c];
    } else if (bits >> 63 != 0) {
      row[c] = -row[c];
    }
  }
}

}  // namespace

Initializer::Initializer(const TableConfig& config, uint64_t seed)
    : config_(config.initializer),
      dtype_(config.layout.weights().dtype),
      dim_(config.dim()),
      salt_(Mix64(seed + 0x9e3779b97f4a7c15ULL)) {
  for (unsigned char letter : config.name) salt_ = Mix64(salt_ + letter);
}

// A 16-bit row is the float32 one, rounded to the nearest.
void Initializer::Fill(const Key* keys, std::byte* const* rows, size_t n) const {
  float* drawn[kRows];
  if (dtype_ == DType::kFloat32) {
    std::transform(rows, rows + n, drawn, [](std::byte* row) { return AsFloats(row); });
    return Draw(keys, drawn, n);
  }
  float values[kMaxDim];  // On the stack, since a swap that has begun must not fail.
  const size_t most = kMaxDim / dim_;
  for (size_t begin = 0; begin < n; begin += most) {
    const size_t count = std::min(most, n - begin);
    for (size_t i = 0; i < count; ++i) drawn[i] = values + i * dim_;
    Draw(keys + begin, drawn, count);
    for (size_t i = 0; i < count; ++i) Narrow(dtype_, drawn[i], 1, dim_, rows[begin + i]);
  }
}

void Initializer::Draw(const Key* keys, float* const* rows, size_t n) const {
  if (!config_.sample.empty()) {
    for (size_t i = 0; i < n; ++i) FillFromSample(config_, salt_, keys[i], rows[i], dim_);
    return;
  }
  if (config_.distribution == Distribution::kConstant) {
    for (size_t i = 0; i < n; ++i) {
      if (config_.constant_row.empty()) {
        std::fill_n(rows[i], dim_, config_.center);
      } else {
        CopyRow(rows[i], config_.constant_row.data(), dim_);
      }
    }
    return;
  }
  const size_t rows_in_block = std::max<size_t>(kBlockFloats / dim_, 1);
  for (size_t i = 0; i < n; i += rows_in_block) {
    for (size_t first = 0; first < dim_; first += kBlockFloats) {
      FillBlock(config_, salt_, keys + i, rows + i, std::min(rows_in_block, n - i), first,
                std::min(kBlockFloats, dim_ - first));
    }
  }
}

}  // namespace mxrec
