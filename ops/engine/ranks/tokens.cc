#include "engine/ranks/tokens.h"

#include <mutex>
#include <unordered_map>
#include <utility>

#include "engine/base/fork.h"

namespace mxrec {
namespace {

struct Tokens {
  ForkSafeMutex mutex;
  int64_t serials = 0;
  std::unordered_map<int64_t, Token> live;
  std::vector<Token> events;
  bool unclaimed_in_events = false, unclaimed_in_taken = false;
};

// Never destroyed: a session may close while the process exits.
Tokens& TheTokens() {
  static auto* tokens = new Tokens;
  return *tokens;
}

void FreeToken(const Token* token) {
  Tokens& tokens = TheTokens();
  std::lock_guard<ForkSafeMutex> lock(tokens.mutex);
  Token& event = tokens.events.emplace_back(*token);
  event.is_freed = true;
  tokens.unclaimed_in_events |= !event.is_claimed;
  tokens.live.erase(event.serial);
}

}  // namespace

std::shared_ptr<const Token> IssueToken(int64_t run, int64_t watcher) {
  Tokens& tokens = TheTokens();
  std::unique_lock<ForkSafeMutex> lock(tokens.mutex);
  const int64_t serial = ++tokens.serials;
  const Token* token = &tokens.live.emplace(serial, Token{serial, run, watcher}).first->second;
  lock.unlock();
  return {token, FreeToken};
}

void ClaimToken(int64_t serial) {
  Tokens& tokens = TheTokens();
  std::lock_guard<ForkSafeMutex> lock(tokens.mutex);
  const auto entry = tokens.live.find(serial);
  if (entry == tokens.live.end() || std::exchange(entry->second.is_claimed, true)) return;
  tokens.events.push_back(entry->second);
}

std::vector<Token> TakeTokenEvents() {
  Tokens& tokens = TheTokens();
  std::lock_guard<ForkSafeMutex> lock(tokens.mutex);
  tokens.unclaimed_in_taken |= std::exchange(tokens.unclaimed_in_events, false);
  return std::exchange(tokens.events, {});
}

void SettleTokenEvents() {
  std::lock_guard<ForkSafeMutex> lock(TheTokens().mutex);
  TheTokens().unclaimed_in_taken = false;
}

bool IsWithdrawalDue() {
  std::lock_guard<ForkSafeMutex> lock(TheTokens().mutex);
  return TheTokens().unclaimed_in_events || TheTokens().unclaimed_in_taken;
}

}  // namespace mxrec
