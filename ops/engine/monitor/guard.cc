#include "engine/monitor/guard.h"

#include <algorithm>
#include <random>

#include "engine/base/error.h"
#include "engine/base/weak_registry.h"

namespace mxrec {
namespace {

// The hook takes them after every run. This bounds those of runs that go around it.
constexpr size_t kMostWaitingEvents = 1 << 16;

auto& live_guards = *new WeakRegistry<Guard>;

}  // namespace

std::shared_ptr<Guard> Guard::Make(SpikeRule rule) {
  // Random, so that a graph imported from another process names none of ours.
  std::random_device source;
  const int64_t id = std::uniform_int_distribution<int64_t>(1)(source);
  std::shared_ptr<Guard> guard(new Guard(id, rule));
  live_guards.Put(id, guard);
  return guard;
}

std::shared_ptr<Guard> Guard::Find(int64_t id) { return live_guards.Find(id); }

int64_t Guard::AddChannel(Kind kind, std::string name) {
  std::lock_guard<ForkSafeMutex> lock(mutex_);
  channels_.push_back({kind, std::move(name), {}});
  return channel_count_++;
}

void Guard::Observe(int64_t channel, double value) {
  if (channel < 0 || channel >= channel_count_) {
    Fail(Code::kInvalidArgument, "The guard has no channel ", channel, ".");
  }
  checker_.Add({channel, value});
}

std::vector<Guard::Event> Guard::TakeEvents() {
  checker_.Drain();
  std::lock_guard<ForkSafeMutex> lock(mutex_);
  return std::exchange(events_, {});
}

void Guard::Suspect(const std::string& reason) {
  std::lock_guard<ForkSafeMutex> lock(mutex_);
  if (suspicion_.empty()) suspicion_ = reason;
}

void Guard::CheckMaySave() {
  checker_.Drain();
  std::lock_guard<ForkSafeMutex> lock(mutex_);
  if (suspicion_.empty()) return;
  Fail(Code::kFailedPrecondition, "The fault guard refuses to save suspect state: it saw ",
       suspicion_, ". Restart from the last checkpoint, or accept this state with clear() of the ",
       "SilentFaultHook or SilentFaultCallback.");
}

void Guard::CheckMaySave(uint64_t table_id) {
  for (const std::shared_ptr<Guard>& guard : live_guards.All()) {
    if (guard->Protects(table_id)) guard->CheckMaySave();
  }
}

void Guard::Protect(uint64_t table_id) {
  std::lock_guard<ForkSafeMutex> lock(mutex_);
  protected_tables_.push_back(table_id);
}

bool Guard::Protects(uint64_t table_id) {
  std::lock_guard<ForkSafeMutex> lock(mutex_);
  return std::count(protected_tables_.begin(), protected_tables_.end(), table_id) > 0;
}

void Guard::Clear() {
  checker_.Drain();
  std::lock_guard<ForkSafeMutex> lock(mutex_);
  suspicion_.clear();
  for (Channel& channel : channels_) channel.detector = {};
}

void Guard::Check(const Checker::Sample& sample) {
  std::lock_guard<ForkSafeMutex> lock(mutex_);
  Channel& channel = channels_[sample.channel];
  const bool is_event = channel.kind == Kind::kChecksum
                            ? !(sample.value <= 1)
                            : channel.detector.Observe(rule_, sample.value);
  if (!is_event) return;
  if (suspicion_.empty()) suspicion_ = "a fault in '" + channel.name + "'";
  if (events_.size() < kMostWaitingEvents) events_.emplace_back(sample.channel, sample.value);
}

}  // namespace mxrec
