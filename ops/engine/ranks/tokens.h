#pragma once

#include <cstdint>
#include <memory>
#include <vector>

namespace mxrec {

// A token is a tensor that tells when TensorFlow frees it. One that no op has claimed by then shows
// that a run ended before it got to an exchange, for which other ranks are waiting. Thread-safe.
struct Token {
  int64_t serial;
  int64_t run;
  int64_t watcher;
  bool is_claimed = false;
  bool is_freed = false;
};

// The token counts as freed once the result is.
std::shared_ptr<const Token> IssueToken(int64_t run, int64_t watcher);
void ClaimToken(int64_t serial);

// Each token as it was when it was claimed, and when it was freed, since the last call, in order.
std::vector<Token> TakeTokenEvents();
// The caller has acted on the events that it took.
void SettleTokenEvents();
// Whether a token was freed unclaimed, and that is not settled. Its withdrawal must come before any
// other exchange takes a turn.
bool IsWithdrawalDue();

}  // namespace mxrec
