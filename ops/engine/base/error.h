#pragma once

#include <sstream>
#include <stdexcept>
#include <string>

namespace mxrec {

// The values are TensorFlow's status codes, so the op library forwards them as they are.
// OutOfRange, Aborted and Unavailable are left out on purpose: training loops take the first for
// the end of the input, and MonitoredSession retries the other two without telling anyone.
enum class Code {
  kInvalidArgument = 3,
  kDeadlineExceeded = 4,
  kNotFound = 5,
  kResourceExhausted = 8,
  kFailedPrecondition = 9,
  kInternal = 13,
  kDataLoss = 15,
};

// The engine's one exception, besides std::bad_alloc. Its text names the cause and the remedy.
class Error : public std::runtime_error {
 public:
  Error(Code code, const std::string& message) : std::runtime_error(message), code_(code) {}
  Code code() const { return code_; }

 private:
  Code code_;
};

template <typename... Parts>
[[noreturn]] void Fail(Code code, const Parts&... parts) {
  std::ostringstream message;
  (message << ... << parts);
  throw Error(code, message.str());
}

}  // namespace mxrec
