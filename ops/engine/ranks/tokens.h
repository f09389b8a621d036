#pragma once

#include <cstdint>
#include <memory>
#include <vector>

#include "engine/table/step_tracker.h"

namespace mxrec {

// A token is a tensor that tells when TensorFlow frees it. One that no op has claimed by then shows
// that a run ended before it got to an exchange, for which other ranks are waiting. Thread-safe.
struct Token {
  int64_t serial;
  StepId run;
  int64_t watcher;
};

// The token counts as freed once the result is.
std::shared_ptr<const Token> IssueToken(StepId run, int64_t watcher);

// Those freed since the last call, in order.
std::vector<Token> TakeFreedTokens();

}  // namespace mxrec
