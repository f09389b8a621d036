#pragma once

#include <string>

#include "engine/base/strings.h"
#include "tf/kernel.h"

namespace mxrec::tf {

// Sets a uint8 output to a TensorProto of these strings of `table`, as a vector. ParseTensor reads
// that alike in every release.
void OutputStrings(Context& context, int index, const Strings& strings, const std::string& table);

}  // namespace mxrec::tf
