#pragma once

#include <algorithm>
#include <cstdint>
#include <vector>

#include "engine/table/rows.h"

namespace mxrec {

// When a table evicts. It is saved with the keys, so a restore brings back what was then due, and
// cancels what has become due since.
struct EvictionSchedule {
  // EvictHook's state, or kNoTime: the global step and the time when it last looked, and the time
  // from which its interval counts. Times are nanoseconds since 1970.
  int64_t step = kNoTime;
  int64_t checked_at = kNoTime;
  int64_t evicted_at = kNoTime;
  bool is_behind = false;  // The table has been trained since the hook looked.

  bool waits = false;         // The next step that can will evict first.
  bool is_requested = false;  // Replicas evict together, once this rank has told the others.

  void AddTo(TableState* state) const {
    if (step != kNoTime) (*state)["hook_step"] = step;
    if (checked_at != kNoTime) (*state)["hook_checked_at"] = checked_at;
    if (evicted_at != kNoTime) (*state)["hook_evicted_at"] = evicted_at;
    if (is_behind) (*state)["hook_is_behind"] = 1;
    if (waits || is_requested) (*state)["eviction_waits"] = 1;
  }

  // Of several shards it takes the one that is furthest behind: evicting twice does no harm.
  static EvictionSchedule Of(const std::vector<TableState>& states) {
    const auto least = [&](const char* name) {
      int64_t value = states.empty() ? kNoTime : ValueIn(states[0], name, kNoTime);
      for (const TableState& state : states) value = std::min(value, ValueIn(state, name, kNoTime));
      return value;
    };
    const auto any = [&](const char* name) {
      return std::any_of(states.begin(), states.end(),
                         [&](const TableState& state) { return ValueIn(state, name, 0) != 0; });
    };
    return {least("hook_step"),    least("hook_checked_at"), least("hook_evicted_at"),
            any("hook_is_behind"), any("eviction_waits"),    false};
  }
};

}  // namespace mxrec
