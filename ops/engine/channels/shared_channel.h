#pragma once

#include "engine/channels/shared_queue.h"

namespace mxrec::channels {

// The host's end of a queue in shared memory.
//
// The swap kernel takes one message and puts one, whatever it has to move. So for a swap that goes
// only this channel's way there is an idle queue, which goes the other way. The host keeps it
// empty, or full of empty messages, each time that it uses the channel.
class SharedChannel : public Channel {
 public:
  explicit SharedChannel(const ChannelOptions& options);

  bool Send(const Message& message, Timeout timeout) override;
  std::optional<Message> Receive(Timeout timeout) override;
  void Clear() override;
  size_t Size() override { return queue_->Size(); }
  void Close(const std::string& reason) override;

  int64_t address() const { return queue_->address(); }
  int64_t idle_address() const { return idle_->address(); }

 private:
  void TendIdleQueue();

  const ChannelOptions options_;
  std::shared_ptr<SharedQueue> queue_, idle_;
  std::atomic<bool> is_closed_{false};
};

// The queue of a channel on a card, for matrices of at most `bytes`, and its idle queue. A graph
// holds their addresses, so they are made before the channel is opened, and may outlive it.
std::pair<std::shared_ptr<SharedQueue>, std::shared_ptr<SharedQueue>> CardQueues(
    const std::string& channel, int32_t device, std::optional<size_t> bytes);

}  // namespace mxrec::channels
