#include "engine/ranks/tokens.h"

#include <atomic>
#include <mutex>
#include <utility>

namespace mxrec {
namespace {

struct Freed {
  std::mutex mutex;
  std::vector<Token> tokens;
};

// Never destroyed: a session may close while the process exits.
Freed& TheFreed() {
  static auto* freed = new Freed;
  return *freed;
}

}  // namespace

std::shared_ptr<const Token> IssueToken(StepId run, int64_t watcher) {
  static std::atomic<int64_t> serials{0};
  return {new Token{++serials, run, watcher}, [](const Token* token) {
            const std::unique_ptr<const Token> owned(token);
            std::lock_guard<std::mutex> lock(TheFreed().mutex);
            TheFreed().tokens.push_back(*token);
          }};
}

std::vector<Token> TakeFreedTokens() {
  std::lock_guard<std::mutex> lock(TheFreed().mutex);
  return std::exchange(TheFreed().tokens, {});
}

}  // namespace mxrec
