// Staged swaps: a step has no host op, and the host has planned it before it starts.
//
// What the planner knows ahead is only a hint, from the input pipeline. It plans the next batch
// from that, with no trace in the table, and sends the result down its channels. A step then starts
// with a handshake, in which it sends its real keys. If they are those of the plan, and nothing has
// undone it, the planner says go at once. Otherwise it clears the channels, and plans again first.
// So nobody declares steps, and saves, evictions, restores and restarts need no care. All other
// work is done while the device computes. See member.h.
//
// Channels, after `{prefix}_`: `request` goes up, and `go`, `ack` and `lookup` down. Member m has
// `{m}_h2d` and `{m}_d2h`, whose messages are one float32 [n, floats in a record]. Each step has
// one message on `lookup` and on each `h2d`, which it reads after its go.
//
// A request starts with an int64 [4], and gets one reply: an int64 [1] with the step's sequence
// number, or an abnormal message. After an error the planner lives on.
//
//   [kBegin, sentinel, 0, 0], and for each member: int64 [1] its batch's id, or 0 for a new one;
//   int64 its
//     keys, which may be followed by kNoKey; int32 their counts, or none; int64 the batch's times.
//     The reply is on `go`. The sentinel is for several ranks, and else 0: see ranks/sentinels.h.
//   [kSwapped, 0, the number on `go`, that on `lookup`], once the device has scattered. With
//     Mode::kVictims each `d2h` has a message by then. The reply is on `ack`, and the step's update
//     waits for it. Other numbers than the step's show that a cancelled run left its go behind.
//   [kNoise, member, the number on `go`, 0], and int32 rows that the step is to update. Only with
//     Mode::kMirror and 16-bit weights. Its reply alone is another: each row's int64 noise, on
//     `{m}_noise`. See FillNoise.
//   [kUpdated, member, the number on `go`, whether it was skipped], and int32 rows, whose records
//     are on `d2h`. Rows beyond the cache are padding. Only with Mode::kMirror. The reply is on
//     `ack`.
//
// `lookup` has an int64 [1] with the sequence number, and for each member, as int32: each key's
// row, or 0; the same with kNoRow where no gradient goes; whether it has one; the rows to scatter
// `h2d` to; and those to gather to `d2h`. The last two are padded with the spare row.
//
// On several ranks those are for the keys that this rank owns, and Routed::splits follow. A step
// gets an end of sequence in place of its go if another rank's input has ended. See router.h.

#pragma once

#include <atomic>
#include <condition_variable>
#include <memory>
#include <mutex>
#include <optional>
#include <thread>

#include "engine/staged/hints.h"
#include "engine/staged/member.h"
#include "engine/staged/router.h"

namespace mxrec::staged {

enum Request : int64_t { kBegin = 1, kSwapped = 2, kUpdated = 3, kNoise = 4 };

// Serves one training group of each of its tables, all of which a step looks up if it does one.
class Planner {
 public:
  // Opens its channels, and starts its threads. A forked child that drops it leaves it alone.
  // A spec with peers needs `exchanges`, which outlives it.
  static std::shared_ptr<Planner> Start(PlannerSpec spec,
                                        std::vector<std::shared_ptr<Table>> tables,
                                        Exchanges* exchanges = nullptr);

  Planner(const Planner&) = delete;
  Planner& operator=(const Planner&) = delete;
  ~Planner();

  int64_t number() const { return number_; }  // The scope of its channels.
  // Returns once it has done all that it can ahead of the next step, short of waiting for peers.
  void WaitUntilIdle();

 private:
  Planner(PlannerSpec spec, std::vector<std::shared_ptr<Table>> tables, Exchanges* exchanges);

  // One thread answers requests, and the other works ahead. They take turns, but a request is
  // received, and so timed, while the other is at work.
  void Listen();
  void Answer(const channels::Message& request);
  void Begin(const channels::Message& request, int64_t received_at);
  bool BeginMembers(const std::vector<BatchId>& batches, const std::vector<BatchKeys>& keys);
  bool BeginWithPeers(const std::vector<BatchId>& batches, const std::vector<BatchKeys>& own,
                      int64_t sentinel);
  void Swapped(int64_t go, int64_t lookup);
  void SendNoise(const int64_t* header, const channels::Message& request);
  void Updated(const int64_t* header, const channels::Message& request);
  Member& MirroredMember(int64_t index);
  bool IsUpdating(int64_t go) const { return has_swapped_ && go == step_; }
  void AbandonStep();
  void SendLookup();

  void Work();
  bool WorkAhead();
  void GuessForPeers();
  void Wake();

  template <typename Action>
  void ForEachMember(const Action& action);
  bool is_card_with_peers() const { return router_ && spec_.mode == Mode::kMirror; }
  void Report(Code code, const std::string& text) const;
  void Close(const std::string& reason);

  const PlannerSpec spec_;
  const int64_t number_;
  const std::shared_ptr<channels::Channel> request_, go_, ack_, lookup_;

  Exchanges* const exchanges_;

  std::mutex wake_mutex_;  // Taken last.
  std::condition_variable wake_;
  bool is_woken_ = false, is_working_ = false;
  std::atomic<bool> is_closing_{false};

  std::mutex turn_;  // Guards the rest. Taken before any table's lock.
  std::vector<std::unique_ptr<Member>> members_;
  std::vector<std::unique_ptr<HintQueue>> hints_;
  std::optional<Router> router_;
  std::shared_ptr<const Routed> routed_, routed_on_lookup_;  // What the members' plans are for.
  int64_t sequence_ = 0;                                     // Of the last message on `lookup`.
  int64_t plans_on_lookup_ = 0;  // The members' plans_made, summed, when that was sent.
  int64_t step_ = 0;             // The sequence number of the step in progress, or 0.
  bool has_swapped_ = false;
  bool has_caught_up_ = false;  // WorkAhead has committed that step.
  // The device has read all that was sent for the last step, so the next one's may follow.
  bool may_send_ = true;

  std::thread listener_, worker_;
};

// acltdt carries no text. So this gives the last error of a planner on a card, once.
std::optional<Failure> TakePlannerError();

}  // namespace mxrec::staged
