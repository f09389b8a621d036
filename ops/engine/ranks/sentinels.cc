#include "engine/ranks/sentinels.h"

#include <algorithm>
#include <mutex>
#include <unordered_map>
#include <utility>

#include "engine/base/fork.h"

namespace mxrec {
namespace {

struct Sentinels {
  ForkSafeMutex mutex;
  int64_t serials = 0;
  std::unordered_map<int64_t, Sentinel> live;
  std::vector<Sentinel> events;
  bool took_unconsumed = false;  // Among the events that are taken, and not yet settled.

  bool has_unconsumed_event() const {
    return !std::all_of(events.begin(), events.end(), [](auto& it) { return it.is_consumed; });
  }
};

// Never destroyed: a session may close while the process exits.
Sentinels& sentinels = *new Sentinels;

void FreeSentinel(const Sentinel* sentinel) {
  std::lock_guard<ForkSafeMutex> lock(sentinels.mutex);
  Sentinel& event = sentinels.events.emplace_back(*sentinel);
  event.is_freed = true;
  sentinels.live.erase(event.serial);
}

}  // namespace

std::shared_ptr<const Sentinel> IssueSentinel(int64_t run, int64_t listener) {
  std::unique_lock<ForkSafeMutex> lock(sentinels.mutex);
  const int64_t serial = ++sentinels.serials;
  const Sentinel* sentinel =
      &sentinels.live.emplace(serial, Sentinel{serial, run, listener}).first->second;
  lock.unlock();
  return {sentinel, FreeSentinel};
}

void ConsumeSentinel(int64_t serial) {
  std::lock_guard<ForkSafeMutex> lock(sentinels.mutex);
  const auto entry = sentinels.live.find(serial);
  if (entry == sentinels.live.end() || std::exchange(entry->second.is_consumed, true)) return;
  sentinels.events.push_back(entry->second);
}

std::vector<Sentinel> TakeSentinelEvents() {
  std::lock_guard<ForkSafeMutex> lock(sentinels.mutex);
  sentinels.took_unconsumed |= sentinels.has_unconsumed_event();
  return std::exchange(sentinels.events, {});
}

void SettleSentinelEvents() {
  std::lock_guard<ForkSafeMutex> lock(sentinels.mutex);
  sentinels.took_unconsumed = false;
}

bool IsWithdrawalDue() {
  std::lock_guard<ForkSafeMutex> lock(sentinels.mutex);
  return sentinels.took_unconsumed || sentinels.has_unconsumed_event();
}

}  // namespace mxrec
