#pragma once

#include <condition_variable>
#include <deque>
#include <mutex>

#include "engine/channels/channel.h"

namespace mxrec::channels {

// Both ends are in this process, so a message is handed over and never copied.
class ProcessChannel : public Channel {
 public:
  explicit ProcessChannel(const ChannelOptions& options) : capacity_(options.capacity) {}

  bool Send(const Message& message, Timeout timeout) override;
  std::optional<Message> Receive(Timeout timeout) override;
  void Clear() override;
  size_t Size() override;
  void Close(const std::string& reason) override;

  // Sends a request, and gives the next message of `replies`, or nothing after `timeout`. It first
  // drops the replies that an earlier caller did not wait for. Callers take turns.
  std::optional<Message> Call(const Message& request, Channel& replies, Timeout timeout);

 private:
  const size_t capacity_;
  std::mutex calling_;
  std::mutex mutex_;
  std::condition_variable changed_;
  std::deque<Message> messages_;
  std::optional<std::string> closed_;
};

}  // namespace mxrec::channels
