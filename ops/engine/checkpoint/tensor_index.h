#pragma once

#include <optional>
#include <string>
#include <string_view>

#include "engine/base/file.h"

namespace mxrec::checkpoint {

// Whether the TensorFlow checkpoint at `prefix` has a tensor of this name, which no op can tell
// without failing the step. Gives nothing if `<prefix>.index` is missing or is not understood: then
// it is for TensorFlow to say what is wrong with it.
std::optional<bool> HasTensor(FileSystem& system, const std::string& prefix, std::string_view name);

// The same, given the bytes of that file.
std::optional<bool> IndexLists(std::string_view index, std::string_view name);

}  // namespace mxrec::checkpoint
