#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "engine/channels/channel.h"

namespace mxrec::staged {

// Who has the records that are in the cache.
enum class Mode {
  kVictims,  // The device alone, so a step sends its victims to the host. See DeviceCache.
  kMirror,   // The host too, so a step sends what it has updated. See MirroredCache.
};

// What a planner on several ranks needs besides. See Router.
struct Peers {
  std::string name;  // Of its exchanges. Unlike its prefix, it is the same on every rank.
  // For each member: what this rank's own keys are padded to, as in device/padding.h; and the
  // length of its keys for each owner, 0 if that varies, or kToAll for a replica, whose keys all go
  // to all.
  std::vector<int64_t> own_sizes, pad_to;

  static constexpr int64_t kToAll = -1;
};

// Mirrors `mx_rec.native.staged_ops.PlannerSpec`.
struct PlannerSpec {
  std::string prefix;  // Of its channels' names.
  Mode mode = Mode::kVictims;
  std::vector<int64_t> sizes;  // What each member's keys are padded to: see device/padding.h.
  channels::Transport transport = channels::Transport::kProcess;
  bool shared_memory = false;
  int32_t device = 0;
  channels::Timeout timeout{600'000};  // For a channel that stays full or empty.
  bool writes_through = false;         // With kVictims: DeviceCache's `mirrored`.
  std::optional<Peers> peers;          // Then `sizes` are for the keys that this rank owns.

  // Opens `{prefix}_{suffix}`. One that `has_records` may be in shared memory.
  std::shared_ptr<channels::Channel> Open(const std::string& suffix, channels::Direction direction,
                                          int64_t scope, bool has_records = false) const;
  // Throws if the channel stays full.
  void Send(channels::Channel& channel, const channels::Message& message) const;
};

// Reads the `name=value` lines that a graph stores. Throws on anything else.
PlannerSpec ParsePlannerSpec(const std::string& text);

}  // namespace mxrec::staged
