#pragma once

#include <atomic>
#include <memory>
#include <mutex>
#include <string>
#include <utility>
#include <vector>

#include "engine/monitor/spikes.h"

namespace mxrec {

// What one SilentFaultHook shares with its ops in one graph. Any thread may call any method.
//
// Ops name it by `id`. Once its owner has dropped it, or in another process, they do nothing.
class Guard {
 public:
  using Event = std::pair<int64_t, double>;  // A channel, and its value.

  static std::shared_ptr<Guard> Make(SpikeRule rule);
  // Null if there is none.
  static std::shared_ptr<Guard> Find(int64_t id);
  ~Guard();

  int64_t id() const { return id_; }

  // A channel is one watched tensor. Returns its number.
  int64_t AddChannel(std::string name);
  // A sample of a gradient's channel.
  void Observe(int64_t channel, double sample);
  // An event that needs no judging.
  void Report(int64_t channel, double value);
  std::vector<Event> TakeEvents();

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
    std::string name;
    SpikeDetector detector;
  };

  Guard(int64_t id, SpikeRule rule) : id_(id), rule_(rule) {}
  bool Protects(uint64_t table_id);
  Channel& ChannelAt(int64_t channel);
  void AddEvent(int64_t channel, double value);

  const int64_t id_;
  const SpikeRule rule_;
  std::mutex mutex_;
  std::vector<Channel> channels_;
  std::vector<Event> events_;
  std::string suspicion_;
  std::vector<uint64_t> protected_tables_;
};

}  // namespace mxrec
