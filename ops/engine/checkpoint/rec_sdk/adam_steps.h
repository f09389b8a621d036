#pragma once

#include <cstdint>
#include <optional>
#include <string>

namespace mxrec::checkpoint::rec_sdk {

struct AdamSteps {
  std::optional<int64_t> steps;
  std::string doubt;  // For the user. Empty if there is none.
};

// How many steps LazyAdam had taken, from the beta powers in the TensorFlow checkpoint `prefix`.
AdamSteps ReadAdamSteps(const std::string& prefix, const std::string& table);

}  // namespace mxrec::checkpoint::rec_sdk
