#pragma once

#include <functional>
#include <mutex>

#include "engine/channels/acl.h"
#include "engine/channels/channel.h"

namespace mxrec::channels {

// The host's end of one of a card's channels.
class AclChannel : public Channel {
 public:
  explicit AclChannel(const ChannelOptions& options);
  AclChannel(const AclChannel&) = delete;
  AclChannel& operator=(const AclChannel&) = delete;
  ~AclChannel() override;

  bool Send(const Message& message, Timeout timeout) override;
  std::optional<Message> Receive(Timeout timeout) override;
  void Clear() override;
  size_t Size() override;
  void Close(const std::string& reason) override;

 private:
  // Repeats a call that says `busy`, with short timeouts: nothing wakes a thread that acltdt holds.
  bool Retry(int busy, const char* function, Timeout timeout,
             const std::function<int(int32_t)>& call);
  void CheckOpen();

  const Acl& acl_;
  const int32_t device_;
  const std::string subject_;
  void* handle_;
  std::mutex mutex_;
  std::optional<std::string> closed_;
};

// A dataset that borrows the message's bytes.
std::shared_ptr<void> DatasetOf(const Acl& acl, const Message& message);
std::shared_ptr<void> EmptyDataset(const Acl& acl);
// The message in a received dataset. Its items keep the dataset, and share its buffer.
Message MessageIn(const Acl& acl, const std::shared_ptr<void>& dataset);

}  // namespace mxrec::channels
