#include "engine/channels/process_channel.h"

namespace mxrec::channels {

bool ProcessChannel::Send(const Message& message, Timeout timeout) {
  message.Check();
  std::unique_lock lock(mutex_);
  if (!changed_.wait_for(lock, timeout, [&] { return closed_ || messages_.size() < capacity_; })) {
    return false;
  }
  if (closed_) Fail(Code::kFailedPrecondition, *closed_);
  messages_.push_back(message);
  lock.unlock();
  changed_.notify_all();
  return true;
}

std::optional<Message> ProcessChannel::Receive(Timeout timeout) {
  std::unique_lock lock(mutex_);
  if (!changed_.wait_for(lock, timeout, [&] { return closed_ || !messages_.empty(); })) {
    return std::nullopt;
  }
  if (messages_.empty()) Fail(Code::kFailedPrecondition, *closed_);
  Message message = std::move(messages_.front());
  messages_.pop_front();
  lock.unlock();
  changed_.notify_all();
  return message;
}

void ProcessChannel::Clear() {
  std::deque<Message> dropped;
  std::lock_guard lock(mutex_);
  dropped.swap(messages_);
  changed_.notify_all();
}

size_t ProcessChannel::Size() {
  std::lock_guard lock(mutex_);
  return messages_.size();
}

void ProcessChannel::Close(const std::string& reason) {
  std::lock_guard lock(mutex_);
  if (!closed_) closed_ = reason;
  changed_.notify_all();
}

std::optional<Message> ProcessChannel::Call(const Message& request, Channel& replies,
                                            Timeout timeout) {
  std::lock_guard turn(calling_);
  replies.Clear();
  return Send(request, timeout) ? replies.Receive(timeout) : std::nullopt;
}

}  // namespace mxrec::channels
