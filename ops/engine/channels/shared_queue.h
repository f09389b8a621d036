// A queue of float32 matrices in memory that a card can reach, laid out as Huawei's swap kernel
// expects. docs/channels.md has the layout.

#pragma once

#include <atomic>
#include <condition_variable>
#include <functional>
#include <mutex>

#include "engine/channels/channel.h"

namespace mxrec::channels {

// One side puts and the other takes, and either may be a card. The host's threads may share it.
class SharedQueue {
 public:
  enum class Side { kHost, kDevice };

  static constexpr size_t kMostMessages = 50;
  static constexpr size_t kLeastBytes = 16384;
  static constexpr size_t kMostBytes = size_t{20} << 30;

  // Throws unless the card can reach the host's memory.
  static void CheckChip();
  // The size of a queue whose matrices have at most `bytes`.
  static size_t BytesToCarry(size_t bytes);
  // For the host alone. Only the pages in use take RAM.
  static std::shared_ptr<SharedQueue> Make(size_t capacity, size_t bytes);
  // The process's queue of this name if it has `bytes`, or a new one, mapped for the card if CANN
  // is installed. Zero takes any size.
  static std::shared_ptr<SharedQueue> Named(const std::string& name, int32_t device,
                                            size_t capacity, size_t bytes);
  // Throws unless a live queue has this address.
  static std::shared_ptr<SharedQueue> At(int64_t address);

  int64_t address() const { return address_; }  // As the device sees it.

  // Both give false after `timeout`. If their function throws, the queue stays as it was.
  bool Put(int64_t rows, int64_t width, Timeout timeout, const std::function<void(float*)>& fill);
  bool Take(Side side, Timeout timeout,
            const std::function<void(const float*, int64_t, int64_t)>& use);
  size_t Size();
  void Clear();
  // As Channel::Close, until Reopen, which also empties it.
  void Close(const std::string& reason);
  void Reopen(size_t capacity);

 private:
  struct Header;
  struct ItemHeader;

  SharedQueue(std::shared_ptr<char> memory, int64_t address, size_t capacity, size_t bytes);
  static std::shared_ptr<SharedQueue> Listed(SharedQueue* queue);

  Header& header() const;
  ItemHeader& ItemAt(uint64_t offset) const;
  uint64_t PlaceFor(uint64_t bytes) const;  // 0 if it is full.
  uint64_t FrontItem() const;               // 0 if it is empty.
  void Drop(uint64_t offset);
  bool Await(std::unique_lock<std::mutex>& lock, Timeout timeout,
             const std::function<bool()>& is_ready);

  const std::shared_ptr<char> memory_;
  const int64_t address_;
  size_t capacity_;
  const size_t bytes_;
  std::mutex mutex_;
  std::condition_variable changed_;
  std::optional<std::string> closed_;
};

}  // namespace mxrec::channels
