#include "engine/math/magnitude.h"

#include <algorithm>
#include <cstdint>
#include <cstring>

#include "engine/math/vector.h"

namespace mxrec {
namespace {

// Without its sign, a float's bits order as its magnitude does, with NaN above infinity. An integer
// maximum vectorizes, and cannot lose a NaN.
MXREC_VECTORIZED int32_t LargestBits(const float* values, size_t n) {
  constexpr size_t kLanes = 2 * kLineFloats;
  const auto bits_at = [values](size_t i) MXREC_INLINE {
    int32_t bits;
    std::memcpy(&bits, values + i, sizeof(bits));
    return bits & 0x7fffffff;
  };
  int32_t lanes[kLanes] = {};
  size_t i = 0;
  for (; i + kLanes <= n; i += kLanes) {
    for (size_t lane = 0; lane < kLanes; ++lane) {
      lanes[lane] = std::max(lanes[lane], bits_at(i + lane));
    }
  }
  int32_t largest = *std::max_element(lanes, lanes + kLanes);
  for (; i < n; ++i) largest = std::max(largest, bits_at(i));
  return largest;
}

}  // namespace

float LargestMagnitude(const float* values, size_t n) {
  const int32_t bits = LargestBits(values, n);
  float largest;
  std::memcpy(&largest, &bits, sizeof(largest));
  return largest;
}

}  // namespace mxrec
