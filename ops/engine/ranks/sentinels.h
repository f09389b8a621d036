#pragma once

#include <cstdint>
#include <memory>
#include <vector>

namespace mxrec {

// A sentinel is a tensor that tells when TensorFlow frees it. One that no op has consumed by then
// shows that a run ended before it got to an exchange that other ranks wait in. Thread-safe.
struct Sentinel {
  int64_t serial;
  int64_t run;
  int64_t listener;
  bool is_consumed = false;
  bool is_freed = false;
};

// The sentinel counts as freed once the result is.
std::shared_ptr<const Sentinel> IssueSentinel(int64_t run, int64_t listener);
void ConsumeSentinel(int64_t serial);

// Each sentinel as it was when consumed, and when freed, since the last call, in order.
std::vector<Sentinel> TakeSentinelEvents();
// The caller has acted on the events that it took.
void SettleSentinelEvents();
// Whether a sentinel was freed unconsumed, and that is not settled. Its withdrawal must come before
// any other exchange is started.
bool IsWithdrawalDue();

}  // namespace mxrec
