#pragma once

// Each instruction set's vectors, with its loads and stores of 16-bit values. A kernel is written
// once, as a template over these, and Compiled gives its form for this CPU.
//
// Vectors are passed by reference, since each set has a calling convention of its own for them.

#include <cstdint>
#include <cstring>

#include "engine/math/instruction_sets.h"
#include "engine/math/precision.h"
#include "engine/math/vector.h"

#if defined(__x86_64__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

namespace mxrec::simd {

template <size_t kCount>
struct Vectors {
  static constexpr size_t kLanes = kCount;
  // Whether the set has Stream, an aligned store past the CPU's caches, and EndStreaming.
  static constexpr bool kStreams = false;
  typedef float Floats __attribute__((vector_size(4 * kCount)));
  typedef uint32_t Bits __attribute__((vector_size(4 * kCount)));
  typedef int32_t Signed __attribute__((vector_size(4 * kCount)));
};

// As the hardware's conversions, these make a NaN quiet and keep the top of its payload.
inline uint32_t Float16ToBits(uint32_t half) {
  const uint32_t sign = (half & 0x8000) << 16, rest = half & 0x7fff;
  if (rest >= 0x7c00) return sign | 0x7f800000 | rest << 13 | (rest > 0x7c00) << 22;
  if (rest >= 0x0400) return sign | ((rest << 13) + (112u << 23));
  const float tiny = static_cast<float>(rest) * 0x1p-24f;
  uint32_t bits;
  std::memcpy(&bits, &tiny, 4);
  return sign | bits;
}

inline uint32_t BitsToFloat16(uint32_t bits) {
  const uint32_t sign = bits >> 16 & 0x8000, rest = bits & 0x7fffffff;
  if (rest > 0x7f800000) return sign | 0x7e00 | (rest >> 13 & 0x3ff);
  if (rest >= 0x47800000) return sign | 0x7c00;
  if (rest < 0x33000000) return sign;
  const bool is_normal = rest >= 0x38800000;
  const uint32_t kept = is_normal ? rest - (112u << 23) : (rest & 0x7fffff) | 0x800000;
  const uint32_t dropped = is_normal ? 13 : 126 - (rest >> 23);
  return sign | (kept + (1u << (dropped - 1)) - 1 + (kept >> dropped & 1)) >> dropped;
}

// StoreFloat16 rounds to the nearest. StoreBfloat16 drops each value's lower half.
template <size_t kCount>
struct Portable : Vectors<kCount> {
  using Bits = typename Vectors<kCount>::Bits;

  static void LoadBfloat16(const std::byte* from, Bits& to) {
    uint16_t halves[kCount];
    std::memcpy(halves, from, sizeof halves);
    for (size_t i = 0; i < kCount; ++i) to[i] = uint32_t{halves[i]} << 16;
  }
  static void LoadFloat16(const std::byte* from, Bits& to) {
    uint16_t halves[kCount];
    std::memcpy(halves, from, sizeof halves);
    for (size_t i = 0; i < kCount; ++i) to[i] = Float16ToBits(halves[i]);
  }
  static void StoreBfloat16(const Bits& from, std::byte* to) {
    uint16_t halves[kCount];
    for (size_t i = 0; i < kCount; ++i) halves[i] = static_cast<uint16_t>(from[i] >> 16);
    std::memcpy(to, halves, sizeof halves);
  }
  static void StoreFloat16(const Bits& from, std::byte* to) {
    uint16_t halves[kCount];
    for (size_t i = 0; i < kCount; ++i) halves[i] = static_cast<uint16_t>(BitsToFloat16(from[i]));
    std::memcpy(to, halves, sizeof halves);
  }
};

using Single = Portable<1>;

#if defined(__aarch64__)

struct Baseline : Vectors<4> {
  static uint16x4_t Load(const std::byte* from) {
    return vld1_u16(reinterpret_cast<const uint16_t*>(from));
  }
  static void Store(uint16x4_t from, std::byte* to) { std::memcpy(to, &from, sizeof from); }

  static void LoadBfloat16(const std::byte* from, Bits& to) {
    to = (Bits)vshll_n_u16(Load(from), 16);
  }
  static void LoadFloat16(const std::byte* from, Bits& to) {
    to = (Bits)vcvt_f32_f16(vreinterpret_f16_u16(Load(from)));
  }
  static void StoreBfloat16(const Bits& from, std::byte* to) {
    Store(vshrn_n_u32((uint32x4_t)from, 16), to);
  }
  static void StoreFloat16(const Bits& from, std::byte* to) {
    Store(vreinterpret_u16_f16(vcvt_f16_f32((float32x4_t)from)), to);
  }
};

#else

using Baseline = Portable<4>;

#endif

#if defined(__x86_64__)

#define MXREC_AVX2 __attribute__((target("avx2,f16c")))
#define MXREC_AVX512 __attribute__((target("avx512f,f16c")))

struct Avx2 : Vectors<8> {
  static constexpr bool kStreams = true;
  MXREC_AVX2 static void Stream(const Floats& from, float* to) { _mm256_stream_ps(to, from); }
  static void EndStreaming() { _mm_sfence(); }

  static __m128i Load(const std::byte* from) {
    return _mm_loadu_si128(reinterpret_cast<const __m128i*>(from));
  }
  static void Store(__m128i from, std::byte* to) { std::memcpy(to, &from, sizeof from); }

  MXREC_AVX2 static void LoadBfloat16(const std::byte* from, Bits& to) {
    to = (Bits)_mm256_cvtepu16_epi32(Load(from)) << 16;
  }
  MXREC_AVX2 static void LoadFloat16(const std::byte* from, Bits& to) {
    to = (Bits)_mm256_cvtph_ps(Load(from));
  }
  MXREC_AVX2 static void StoreBfloat16(const Bits& from, std::byte* to) {
    const auto halves = (__m256i)(from >> 16);
    Store(_mm_packus_epi32(_mm256_castsi256_si128(halves), _mm256_extracti128_si256(halves, 1)),
          to);
  }
  MXREC_AVX2 static void StoreFloat16(const Bits& from, std::byte* to) {
    Store(_mm256_cvtps_ph((__m256)from, _MM_FROUND_TO_NEAREST_INT), to);
  }
};

// AVX-512's own bfloat16 conversion cannot round stochastically, and flushes tiny values to zero,
// which would make the result depend on the CPU. A shift does the work as quickly.
//
// GCC 12 warns of an uninitialized value in the forms that have no mask.
struct Avx512 : Vectors<16> {
  static constexpr __mmask16 kAll = 0xffff;
  static constexpr bool kStreams = true;
  MXREC_AVX512 static void Stream(const Floats& from, float* to) { _mm512_stream_ps(to, from); }
  static void EndStreaming() { _mm_sfence(); }

  MXREC_AVX512 static void LoadBfloat16(const std::byte* from, Bits& to) {
    const __m256i halves = _mm256_loadu_si256(reinterpret_cast<const __m256i*>(from));
    to = (Bits)_mm512_maskz_cvtepu16_epi32(kAll, halves) << 16;
  }
  MXREC_AVX512 static void LoadFloat16(const std::byte* from, Bits& to) {
    const __m256i halves = _mm256_loadu_si256(reinterpret_cast<const __m256i*>(from));
    to = (Bits)_mm512_maskz_cvtph_ps(kAll, halves);
  }
  MXREC_AVX512 static void StoreBfloat16(const Bits& from, std::byte* to) {
    const __m256i halves = _mm512_maskz_cvtepi32_epi16(kAll, (__m512i)(from >> 16));
    std::memcpy(to, &halves, sizeof halves);
  }
  MXREC_AVX512 static void StoreFloat16(const Bits& from, std::byte* to) {
    const __m256i halves = _mm512_maskz_cvtps_ph(kAll, (__m512)from, _MM_FROUND_TO_NEAREST_INT);
    std::memcpy(to, &halves, sizeof halves);
  }
};

#endif

// Loads a vector's worth of a stored row, from `column` on.
template <typename Set, DType kDType>
MXREC_INLINE inline void Load(const std::byte* row, size_t column, typename Set::Floats& to) {
  const std::byte* from = row + column * SizeOf(kDType);
  typename Set::Bits bits;
  if constexpr (kDType == DType::kFloat32) std::memcpy(&bits, from, sizeof bits);
  if constexpr (kDType == DType::kBfloat16) Set::LoadBfloat16(from, bits);
  if constexpr (kDType == DType::kFloat16) Set::LoadFloat16(from, bits);
  to = (typename Set::Floats)bits;
}

// Calls `body(set, column)` for vectors that cover a row: the widest first, and then narrower ones.
template <typename Set, typename Body>
MXREC_INLINE inline void ForEachVector(size_t dim, Body body) {
  size_t column = 0;
  for (; column + Set::kLanes <= dim; column += Set::kLanes) body(Set(), column);
  if (column == dim) return;
  for (; Set::kLanes > 4 && column + 4 <= dim; column += 4) body(Baseline(), column);
  for (; column < dim; ++column) body(Single(), column);
}

template <typename Kernel, typename Result, typename... Arguments>
struct Forms {
#if defined(__x86_64__)
  __attribute__((flatten)) MXREC_AVX512 static Result ForAvx512(Arguments... arguments) {
    return Kernel::template Run<Avx512>(arguments...);
  }
  __attribute__((flatten)) MXREC_AVX2 static Result ForAvx2(Arguments... arguments) {
    return Kernel::template Run<Avx2>(arguments...);
  }
#endif
  static Result ForBaseline(Arguments... arguments) {
    return Kernel::template Run<Baseline>(arguments...);
  }
};

template <typename Kernel, typename Result, typename... Arguments>
Forms<Kernel, Result, Arguments...> FormsOf(Result (*)(Arguments...));

// `Kernel::Run<Set>` for the chosen set, as a pointer to a function. `Run` is MXREC_INLINE.
template <typename Kernel>
auto Compiled() {
  using Each = decltype(FormsOf<Kernel>(&Kernel::template Run<Baseline>));
#if defined(__x86_64__)
  if (ChosenInstructionSet() == InstructionSet::kAvx512) return &Each::ForAvx512;
  if (ChosenInstructionSet() == InstructionSet::kAvx2) return &Each::ForAvx2;
#endif
  return &Each::ForBaseline;
}

// The same for a kernel that is a template over the dtype of the rows that it reads.
template <template <DType> typename Kernel>
auto CompiledFor(DType dtype) {
  if (dtype == DType::kBfloat16) return Compiled<Kernel<DType::kBfloat16>>();
  if (dtype == DType::kFloat16) return Compiled<Kernel<DType::kFloat16>>();
  return Compiled<Kernel<DType::kFloat32>>();
}

// Copies a stored row to floats.
template <typename Set, DType kDType>
MXREC_INLINE inline void WidenRow(const std::byte* row, size_t dim, float* out) {
  ForEachVector<Set>(dim, [&](auto set, size_t column) MXREC_INLINE {
    typename decltype(set)::Floats values;
    Load<decltype(set), kDType>(row, column, values);
    std::memcpy(out + column, &values, sizeof values);
  });
}

}  // namespace mxrec::simd
