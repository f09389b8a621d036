#include "engine/channels/shared_channel.h"

#include <tuple>

namespace mxrec::channels {

std::pair<std::shared_ptr<SharedQueue>, std::shared_ptr<SharedQueue>> CardQueues(
    const std::string& channel, int32_t device, std::optional<size_t> bytes) {
  const auto named = [&](const char* infix, size_t size) {
    return SharedQueue::Named(channel + infix + std::to_string(device), device,
                              SharedQueue::kMostMessages, size);
  };
  return {named("_", bytes ? SharedQueue::BytesToCarry(*bytes) : 0),
          named("_idle_", SharedQueue::kLeastBytes)};
}

SharedChannel::SharedChannel(const ChannelOptions& options) : options_(options) {
  if (options.transport == Transport::kAcltdt) {
    std::tie(queue_, idle_) = CardQueues(options.name, options.device, std::nullopt);
    queue_->Reopen(options.capacity);
    idle_->Reopen(SharedQueue::kMostMessages);
  } else {
    queue_ = SharedQueue::Make(options.capacity, SharedQueue::kMostBytes);
    idle_ = SharedQueue::Make(SharedQueue::kMostMessages, SharedQueue::kLeastBytes);
  }
  TendIdleQueue();
}

void SharedChannel::TendIdleQueue() {
  if (options_.direction == Direction::kToDevice) return idle_->Clear();
  while (!is_closed_ && idle_->Put(0, 0, Timeout(0), [](float*) {})) continue;
}

bool SharedChannel::Send(const Message& message, Timeout timeout) {
  message.Check();
  if (message.items.size() != 1 || message.items[0].dims.size() != 2) {
    Fail(Code::kInvalidArgument, "Channel '", options_.name,
         "' is in shared memory, where a message is one float32 matrix.");
  }
  const Item& item = message.items[0];
  const float* values = item.data<float>();
  TendIdleQueue();
  return queue_->Put(item.dims[0], item.dims[1], timeout,
                     [&](float* to) { std::copy_n(values, item.size(), to); });
}

std::optional<Message> SharedChannel::Receive(Timeout timeout) {
  TendIdleQueue();
  std::optional<Message> message;
  queue_->Take(SharedQueue::Side::kHost, timeout,
               [&](const float* values, int64_t rows, int64_t width) {
                 Item item = Item::Allocate<float>({rows, width});
                 std::copy_n(values, item.size(), item.data<float>());
                 message = Message::Of({std::move(item)});
               });
  return message;
}

void SharedChannel::Clear() {
  TendIdleQueue();
  queue_->Clear();
}

void SharedChannel::Close(const std::string& reason) {
  is_closed_ = true;
  queue_->Close(reason);
  idle_->Close(reason);
}

}  // namespace mxrec::channels
