#pragma once

#include <functional>
#include <optional>

#include "engine/staged/batch_keys.h"
#include "engine/staged/failure.h"
#include "engine/staged/peers.h"
#include "engine/staged/spec.h"
#include "engine/table/config.h"

namespace mxrec::staged {

// One step's keys, once they are at their owners.
struct Routed {
  std::vector<BatchKeys>
      owned;  // For each member: the distinct keys that the ranks want from here.
  // The end of the message on `lookup`. For each member, as int32: how many keys this rank sent to
  // each rank; how many it got from each; each received key's index in `owned`; and each of this
  // rank's own keys' index among those that it sent, or -1 for padding.
  std::vector<channels::Item> splits;
};

// Brings the keys of a planner's members to their owners, on several ranks. Its exchanges are:
//
//   ahead   Each rank's guess of its next keys, so that the owners can plan. One for each step that
//           the ranks agreed to begin, after the first. A rank with no guess withdraws from it.
//   begin   When a step starts: whether the rank's guess held, whether its plans stand, and its
//           times. If both are so on all ranks, this is all that the step waits for.
//   again   Unless every guess held: the real keys.
//   plans   Unless all plans stood: whether the rank could plan. So an error on one rank fails the
//           step on all, before any has entered a collective on its card.
//
// A rank whose run ends before its step starts withdraws from `begin`, as from any exchange. That
// leaves the guesses as they are. A guess is void after a barrier, and after any rank has a new
// planner. One thread at a time may call it.
class Router {
 public:
  // The arguments outlive it. `planner` is a number that no other planner of this process has.
  Router(const PlannerSpec& spec, std::vector<const TableConfig*> configs, Exchanges& exchanges,
         int64_t planner, const std::atomic<bool>& is_closing);

  // Whether Guess may be called.
  bool WantsGuess();
  void Guess(const std::vector<BatchKeys>& own);
  // The result of all ranks' guesses. It does not wait, and is null until they are here.
  std::shared_ptr<const Routed> Ahead();
  bool is_waiting() const { return guess_ && guess_->exchange; }

  struct Agreed {
    std::shared_ptr<const Routed> routed;
    std::vector<BatchKeys> keys;  // Its `owned`, with the ranks' times.
    bool are_all_ready;           // If not, each rank must call AgreeOnPlans.
  };
  // Throws InputEnded, or on all ranks if it does on one. `sentinel` is the run's, or 0.
  Agreed Begin(const std::vector<BatchKeys>& own, int64_t sentinel,
               const std::function<bool(const Routed&)>& is_ready);
  // Throws if any rank has a failure.
  void AgreeOnPlans(const std::optional<Failure>& failure);

 private:
  // This rank's keys, in the order of their owners.
  struct Outgoing {
    std::vector<BatchKeys> own;
    std::vector<Column> columns;  // Each member's keys and counts.
    std::vector<channels::Item> sent, places;
  };

  struct Guessed {
    Outgoing outgoing;
    int64_t barriers;
    std::shared_ptr<Exchange> exchange;    // Until it is done, or has failed.
    std::shared_ptr<const Routed> routed;  // Once it is done.
  };

  Outgoing Arrange(const std::vector<BatchKeys>& own) const;
  std::shared_ptr<const Routed> Merge(const Outgoing& outgoing, Exchange& exchange) const;
  bool Holds(const std::vector<BatchKeys>& own) const;
  void DropVoidGuess();
  // Gives all ranks' `numbers`, joined, and the first rank's failure.
  std::vector<int64_t> Tell(const std::string& name, std::vector<int64_t> numbers,
                            std::optional<Failure>* failure);

  const PlannerSpec& spec_;
  const std::vector<const TableConfig*> configs_;  // The members'.
  Exchanges& exchanges_;
  const int64_t planner_;
  const std::atomic<bool>& is_closing_;
  const size_t ranks_;
  const std::string signature_;
  std::string ahead_name_;  // Names all ranks' planners. Empty before the first step.
  std::optional<Guessed> guess_;
};

}  // namespace mxrec::staged
