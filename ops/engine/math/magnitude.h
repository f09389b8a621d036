#pragma once

#include <cstddef>

namespace mxrec {

// The largest absolute value, or NaN if there is one. 0 for no values.
float LargestMagnitude(const float* values, size_t n);

}  // namespace mxrec
