#pragma once

#include <cstddef>
#include <cstdint>

#include "engine/base/keys.h"

namespace mxrec {

// How a row's values are stored. Graphs store these numbers.
enum class DType { kFloat32 = 0, kBfloat16 = 1, kFloat16 = 2 };

constexpr size_t SizeOf(DType dtype) { return dtype == DType::kFloat32 ? 4 : 2; }
constexpr const char* NameOf(DType dtype) {
  return dtype == DType::kFloat32 ? "float32" : dtype == DType::kBfloat16 ? "bfloat16" : "float16";
}

// A row is whole 32-bit words, so an odd number of 16-bit values is followed by a zero.
constexpr size_t RowWords(DType dtype, size_t dim) { return (dim * SizeOf(dtype) + 3) / 4; }
constexpr size_t RowBytes(DType dtype, size_t dim) { return 4 * RowWords(dtype, dim); }

// Tiers, swaps and files move bytes, and TensorFlow holds the same words as floats.
inline std::byte* AsBytes(float* values) { return reinterpret_cast<std::byte*>(values); }
inline const std::byte* AsBytes(const float* values) {
  return reinterpret_cast<const std::byte*>(values);
}
inline float* AsFloats(std::byte* bytes) { return reinterpret_cast<float*>(bytes); }

// Fills `out` [n, dim] from `n` stored rows. It is exact.
void Widen(DType dtype, const std::byte* rows, size_t n, size_t dim, float* out);
// Stores `values` [n, dim], each rounded to the nearest, and a tie to the even one.
void Narrow(DType dtype, const float* values, size_t n, size_t dim, std::byte* out);
// The first finite value that Narrow would make infinite, or null.
const float* FirstOverflow(DType dtype, const float* values, size_t n);

// An update rounds a value away from zero with a probability equal to the fraction that it drops,
// so that steps too small to store add up all the same. The chance is a hash of the seed, the key,
// the table's count of updates and the column. A resumed run relies on it, so it can never change.
constexpr uint32_t RowNoise(uint64_t seed, Key key, uint64_t step) {
  const uint64_t of_step = Mix64(seed + (step + 1) * 0x9e3779b97f4a7c15ULL);
  return static_cast<uint32_t>(Mix64(of_step ^ static_cast<uint64_t>(key)) >> 32);
}

// Turns a column's number into its 16 bits of noise. `Bits` is uint32_t, or a vector of them.
template <typename Bits>
__attribute__((always_inline)) inline void ToColumnNoise(uint32_t row_noise, Bits& column) {
  column = column * 0x9e3779b9u + row_noise;
  column = (column ^ column >> 15) * 0x2c1b3c6du >> 16;
}

// Widen for one row of a 16-bit dtype, and Narrow with stochastic rounding.
struct RowCodec {
  void (*widen)(const std::byte* row, size_t dim, float* out);
  void (*round)(const float* values, size_t dim, uint32_t row_noise, std::byte* row);

  static RowCodec Of(DType dtype);
};

// How one update stores a table's weights.
struct Rounding {
  DType dtype = DType::kFloat32;  // Which needs none of the rest.
  uint64_t seed = 0;
  uint64_t step = 0;
  const Key* complemented_keys = nullptr;  // By cache row.

  uint32_t NoiseOfRow(int32_t row) const { return RowNoise(seed, ~complemented_keys[row], step); }
};

}  // namespace mxrec
