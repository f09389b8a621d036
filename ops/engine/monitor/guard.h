#pragma once

#include <atomic>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "engine/base/fork.h"
#include "engine/monitor/checker.h"
#include "engine/monitor/spikes.h"

namespace mxrec {

// What one SilentFaultHook shares with its ops in one graph. Any thread may call any method.
//
// Ops only queue samples, which a thread of the guard's own checks. Whatever reads or clears the
// findings waits for the samples that are queued.
//
// Ops name it by `id`. Once its owner has dropped it, or in another process, they do nothing.
class Guard {
 public:
  using Event = std::pair<int64_t, double>;  // A channel, and its value.
  enum class Kind {
    kGradient,  // Its samples are squared magnitudes.
    kChecksum,  // Its samples are errors, in units of what rounding can explain.
  };

  static std::shared_ptr<Guard> Make(SpikeRule rule);
  // Null if there is none.
  static std::shared_ptr<Guard> Find(int64_t id);

  int64_t id() const { return id_; }

  // A channel is one watched tensor. Returns its number.
  int64_t AddChannel(Kind kind, std::string name);
  // Queues a sample. Throws if there is no such channel.
  void Observe(int64_t channel, double value);
  std::vector<Event> TakeEvents();
  // Ends the guard's thread, until the next sample.
  void Rest() { checker_.Stop(); }

  // The first event since `Clear` makes the state suspect, and so does `Suspect`.
  void Suspect(const std::string& reason);
  // Throws if the state is suspect.
  void CheckMaySave();
  // For a save that another rank asks for, which runs no op here. Throws if a guard that protects
  // the table with this id has suspect state.
  static void CheckMaySave(uint64_t table_id);
  void Protect(uint64_t table_id);
  // Forgets the suspicion and the averages.
  void Clear();

  std::atomic<bool> verifies_products{false};

 private:
  struct Channel {
    Kind kind;
    std::string name;
    SpikeDetector detector;
  };

  Guard(int64_t id, SpikeRule rule) : id_(id), rule_(rule) {}
  bool Protects(uint64_t table_id);
  void Check(const Checker::Sample& sample);

  const int64_t id_;
  const SpikeRule rule_;
  std::atomic<int64_t> channel_count_{0};  // So that an op never waits for a check.
  ForkSafeMutex mutex_;
  std::vector<Channel> channels_;
  std::vector<Event> events_;
  std::string suspicion_;
  std::vector<uint64_t> protected_tables_;
  // Last, so that its thread ends before the rest is destroyed.
  Checker checker_{[this](const Checker::Sample& sample) { Check(sample); }};
};

}  // namespace mxrec
