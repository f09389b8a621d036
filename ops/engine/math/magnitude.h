#pragma once

#include <cmath>
#include <cstddef>

namespace mxrec {

// The largest absolute value, or NaN if there is one. 0 for no values.
float LargestMagnitude(const float* values, size_t n);
inline bool AllFinite(const float* values, size_t n) {
  return std::isfinite(LargestMagnitude(values, n));
}

}  // namespace mxrec
