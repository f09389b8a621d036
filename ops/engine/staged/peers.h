// What the rest of a job needs to know of its planners, whose threads run no Python.

#pragma once

#include <atomic>
#include <memory>
#include <optional>
#include <string>
#include <tuple>
#include <vector>

#include "engine/base/error.h"
#include "engine/base/fork.h"
#include "engine/ranks/exchanges.h"

namespace mxrec::staged {

// Another rank has no more batches. The step gets an end of sequence.
struct InputEnded : std::runtime_error {
  InputEnded() : std::runtime_error("Another rank has no more batches.") {}
};

// A planner's wait for an exchange that is slow or has failed. Only Python knows why that is: it
// has the other ranks' messages, and keeps the timeouts. So it looks at these, and ends those that
// cannot succeed. Thread-safe.
class SlowWait {
 public:
  SlowWait(std::string name, std::shared_ptr<Exchange> exchange);

  // Those that planners are in.
  static std::vector<std::shared_ptr<SlowWait>> All();

  const std::string& name() const { return name_; }  // Of the planner's exchanges.
  const std::shared_ptr<Exchange>& exchange() const { return exchange_; }
  int64_t began() const { return began_; }  // By Now.
  // With no `error`, because the input has ended.
  void End(std::optional<std::string> error);

  // Returns once the exchange is done. Throws what End was given, or if `is_closing` gets set.
  static void Await(Exchanges& exchanges, const std::string& name,
                    const std::shared_ptr<Exchange>& exchange, const std::atomic<bool>& is_closing);

 private:
  const std::string name_;
  const std::shared_ptr<Exchange> exchange_;
  const int64_t began_;
  std::optional<std::string> error_;
  std::atomic<bool> has_ended_{false};  // Set after `error_`.
  std::atomic<bool> is_ending_{false};
};

// How far the steps on this rank's card have got. No host op tells that, and a rank that reads or
// saves another's shard must wait until that rank has made the updates that it has made itself.
struct CardProgress {
  // The barriers so far, the steps that all ranks have begun since, and the last one's updates.
  std::tuple<int64_t, int64_t, int64_t> reached;
  bool is_in_step = false;  // More updates of that step may come.

  static CardProgress Current();
  static void BeginStep(int64_t barriers);
  static void CountUpdate();
  static void EndStep();
};

}  // namespace mxrec::staged
