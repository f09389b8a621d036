#include "engine/channels/shared_queue.h"

#include <sys/mman.h>

#include <cerrno>
#include <cstring>

#include "engine/base/pages.h"
#include "engine/base/weak_registry.h"
#include "engine/channels/acl.h"

namespace mxrec::channels {

struct SharedQueue::Header {
  std::atomic<uint64_t> capacity;
  std::atomic<uint64_t> end;  // Items lie before this offset.
  std::atomic<uint64_t> sequence_in, sequence_out;
  std::atomic<uint64_t> front, tail;
  std::atomic<uint64_t> limit;  // Where the tail stood when it went back to the start, or 0.
  std::atomic<uint64_t> sequence_out_ahead, front_ahead;  // For a reader that peeks. Ours does not.
};

// Items lie end to end, and so are aligned only as floats are.
struct [[gnu::packed, gnu::aligned(4)]] SharedQueue::ItemHeader {
  uint64_t total_bytes, sequence;
  int32_t type, rank;
  int64_t rows, width;
  uint64_t bytes, ready_bytes;
};

namespace {

constexpr uint64_t kFirstItem = 128, kItemHeaderBytes = 56;
// A card cannot wake a thread, so one that waits looks this often.
constexpr std::chrono::microseconds kPollInterval{200};
// halHostRegister's flags, for 910_93 and for 910B.
constexpr uint32_t kMapPinnedMemory = 1, kMapThroughPcie = 3;

struct LiveQueues {
  std::mutex naming;
  WeakRegistry<SharedQueue, std::string> by_name;
  WeakRegistry<SharedQueue> by_address;
};

void CheckQueueSize(size_t capacity, size_t bytes) {
  if (capacity < 1 || bytes < SharedQueue::kLeastBytes || bytes > SharedQueue::kMostBytes) {
    Fail(Code::kInvalidArgument, "A queue in shared memory holds at least 1 message, in from ",
         SharedQueue::kLeastBytes, " to ", SharedQueue::kMostBytes, " bytes, not ", capacity,
         " in ", bytes, ".");
  }
}

// It has no name, so the kernel frees it however the process ends.
std::shared_ptr<char> MapAnonymous(size_t bytes) {
  void* memory = mmap(nullptr, bytes, PROT_READ | PROT_WRITE,
                      MAP_SHARED | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (memory == MAP_FAILED) {
    Fail(Code::kResourceExhausted, "Cannot map ", bytes,
         " bytes of shared memory for swaps: ", std::strerror(errno),
         ". Pass init(use_shm_swap=False).");
  }
  return {static_cast<char*>(memory), [bytes](char* mapped) { munmap(mapped, bytes); }};
}

std::shared_ptr<char> AllocatePinned(const Acl& acl, size_t bytes) {
  const auto free = acl.Find<int(void*)>("aclrtFreeHost");
  void* memory = nullptr;
  Acl::Check(acl.Find<int(void**, size_t)>("aclrtMallocHost")(&memory, bytes), "aclrtMallocHost",
             std::to_string(bytes) + " bytes");
  return {static_cast<char*>(memory), free};
}

bool SharesPinnedMemory(const Acl& acl) {
  const char* name = acl.Find<const char*()>("aclrtGetSocName")();
  const std::string chip = name == nullptr ? "unknown" : name;
  if (chip.find("910_93") != std::string::npos) return true;
  if (chip.find("910B") != std::string::npos) return false;
  Fail(Code::kFailedPrecondition, "The chip is ", chip,
       ", and only the 910B and 910_93 can swap through shared memory.");
}

std::shared_ptr<char> MapForCard(int32_t device, size_t bytes, void** address) {
  const Acl& acl = Acl::Get();
  acl.SetDevice(device);
  const bool is_pinned = SharesPinnedMemory(acl);
  const auto map = acl.Find<int(void*, uint64_t, uint32_t, uint32_t, void**)>("halHostRegister");
  const auto unmap = acl.Find<int(void*, uint32_t)>("halHostUnregister");
  std::shared_ptr<char> memory = is_pinned ? AllocatePinned(acl, bytes) : MapAnonymous(bytes);
  Acl::Check(
      map(memory.get(), bytes, is_pinned ? kMapPinnedMemory : kMapThroughPcie, device, address),
      "halHostRegister", std::to_string(bytes) + " bytes");
  return {memory.get(), [owned = memory, unmap, device](char* mapped) mutable {
            unmap(mapped, device);
            owned.reset();
          }};
}

}  // namespace

void SharedQueue::CheckChip() { SharesPinnedMemory(Acl::Get()); }

// An empty queue has room on one side of its front, wherever that is.
size_t SharedQueue::BytesToCarry(size_t bytes) {
  const size_t half = std::min(bytes, kMostBytes) + kItemHeaderBytes + kFirstItem + 8;
  return std::min(RoundUp(2 * half, kLeastBytes), kMostBytes);
}

SharedQueue::SharedQueue(std::shared_ptr<char> memory, int64_t address, size_t capacity,
                         size_t bytes)
    : memory_(std::move(memory)), address_(address), bytes_(bytes) {
  static_assert(sizeof(Header) == 72 && sizeof(ItemHeader) == kItemHeaderBytes);
  Reopen(capacity);
}

std::shared_ptr<SharedQueue> SharedQueue::Listed(SharedQueue* made) {
  const std::shared_ptr<SharedQueue> queue(made);
  OnePerProcess<LiveQueues>().by_address.Put(queue->address(), queue);
  return queue;
}

std::shared_ptr<SharedQueue> SharedQueue::Make(size_t capacity, size_t bytes) {
  CheckQueueSize(capacity, bytes);
  const std::shared_ptr<char> memory = MapAnonymous(bytes);
  return Listed(new SharedQueue(memory, reinterpret_cast<int64_t>(memory.get()), capacity, bytes));
}

std::shared_ptr<SharedQueue> SharedQueue::Named(const std::string& name, int32_t device,
                                                size_t capacity, size_t bytes) {
  LiveQueues& live = OnePerProcess<LiveQueues>();
  std::lock_guard lock(live.naming);
  std::shared_ptr<SharedQueue> queue = live.by_name.Find(name);
  if (queue != nullptr && queue->bytes_ >= bytes) return queue;
  if (bytes == 0) bytes = kMostBytes;
  CheckQueueSize(capacity, bytes);
  if (Acl::IsInstalled()) {
    void* address = nullptr;
    const std::shared_ptr<char> memory = MapForCard(device, bytes, &address);
    queue = Listed(new SharedQueue(memory, reinterpret_cast<int64_t>(address), capacity, bytes));
  } else {
    queue = Make(capacity, bytes);
  }
  live.by_name.Put(name, queue);
  return queue;
}

std::shared_ptr<SharedQueue> SharedQueue::At(int64_t address) {
  auto queue = OnePerProcess<LiveQueues>().by_address.Find(address);
  if (queue == nullptr) {
    Fail(Code::kInvalidArgument, "No queue in shared memory is at ", address,
         ". Take the address from get_shm_mem, in the process that runs the graph.");
  }
  return queue;
}

SharedQueue::Header& SharedQueue::header() const {
  return *reinterpret_cast<Header*>(memory_.get());
}

// The other side writes the offsets too.
SharedQueue::ItemHeader& SharedQueue::ItemAt(uint64_t offset) const {
  if (offset < kFirstItem || offset > bytes_ - kItemHeaderBytes || offset % sizeof(float) != 0) {
    Fail(Code::kDataLoss, "A queue in shared memory is damaged: it has an item at ", offset, ".");
  }
  return *reinterpret_cast<ItemHeader*>(memory_.get() + offset);
}

// Going back to the start as soon as there is room keeps the pages in use few.
uint64_t SharedQueue::PlaceFor(uint64_t bytes) const {
  if (header().sequence_in - header().sequence_out >= capacity_) return 0;
  const uint64_t front = header().front, tail = header().tail;
  if (tail < front) return tail + bytes < front && front <= bytes_ ? tail : 0;
  if (kFirstItem + bytes < front) return kFirstItem;
  return tail <= bytes_ && tail + bytes <= bytes_ - kFirstItem ? tail : 0;
}

uint64_t SharedQueue::FrontItem() const {
  if (header().sequence_in == header().sequence_out) return 0;
  const uint64_t front = header().front;
  return front == header().limit ? kFirstItem : front;
}

// The other side takes the new front to mean that the limit is cleared.
void SharedQueue::Drop(uint64_t offset) {
  const uint64_t next = offset + ItemAt(offset).total_bytes;
  if (offset != header().front) header().limit = 0;
  header().front = header().front_ahead = next;
  header().sequence_out = header().sequence_out_ahead = header().sequence_out + 1;
  changed_.notify_all();
}

bool SharedQueue::Await(std::unique_lock<std::mutex>& lock, Timeout timeout,
                        const std::function<bool()>& is_ready) {
  const auto deadline = std::chrono::steady_clock::now() + timeout;
  while (!is_ready()) {
    if (closed_) Fail(Code::kFailedPrecondition, *closed_);
    if (std::chrono::steady_clock::now() >= deadline) return false;
    changed_.wait_for(lock, kPollInterval);
  }
  return true;
}

bool SharedQueue::Put(int64_t rows, int64_t width, Timeout timeout,
                      const std::function<void(float*)>& fill) {
  const uint64_t bytes = rows * width * sizeof(float), total = kItemHeaderBytes + bytes;
  if (2 * (total + kFirstItem) > bytes_) {
    Fail(Code::kResourceExhausted, "A swap of ", bytes,
         " bytes needs more than half of its queue "
         "in shared memory, which has ",
         bytes_, ". Pass init(use_shm_swap=False).");
  }
  std::unique_lock lock(mutex_);
  uint64_t offset = 0;
  if (!Await(lock, timeout, [&] { return !closed_ && (offset = PlaceFor(total)) != 0; })) {
    return false;
  }
  const uint64_t sequence = header().sequence_in + 1;
  ItemHeader& item = ItemAt(offset);
  fill(reinterpret_cast<float*>(&item + 1));
  item = {total, sequence, 0, 2, rows, width, bytes, bytes};
  if (offset != header().tail) header().limit = header().tail.load();
  header().tail = offset + total;
  header().sequence_in = sequence;
  changed_.notify_all();
  return true;
}

bool SharedQueue::Take(Side side, Timeout timeout,
                       const std::function<void(const float*, int64_t, int64_t)>& use) {
  std::unique_lock lock(mutex_);
  uint64_t offset = 0;
  // A host may count an item in before it has copied it. Huawei's kernel counts one in once it is
  // whole, and leaves its ready_bytes at 0.
  const auto is_whole = [&] {
    offset = FrontItem();
    return offset != 0 &&
           (side == Side::kHost || ItemAt(offset).ready_bytes >= ItemAt(offset).bytes);
  };
  if (!Await(lock, timeout, is_whole)) return false;
  const ItemHeader item = ItemAt(offset);
  uint64_t count = 0;
  if (item.type != 0 || item.rank != 2 || item.rows < 0 || item.width < 0 ||
      __builtin_mul_overflow(item.rows, item.width, &count) || count > bytes_ ||
      count * sizeof(float) != item.bytes || item.total_bytes != item.bytes + kItemHeaderBytes ||
      item.total_bytes > bytes_ - offset) {
    Fail(Code::kDataLoss, "A queue in shared memory is damaged: its item at ", offset,
         " is no float32 matrix.");
  }
  use(reinterpret_cast<const float*>(&ItemAt(offset) + 1), item.rows, item.width);
  Drop(offset);
  return true;
}

size_t SharedQueue::Size() {
  const uint64_t taken = header().sequence_out;
  return header().sequence_in - taken;
}

void SharedQueue::Clear() {
  std::lock_guard lock(mutex_);
  for (size_t left = std::min(Size(), capacity_); left > 0; --left) Drop(FrontItem());
}

void SharedQueue::Close(const std::string& reason) {
  std::lock_guard lock(mutex_);
  if (!closed_) closed_ = reason;
  changed_.notify_all();
}

void SharedQueue::Reopen(size_t capacity) {
  std::lock_guard lock(mutex_);
  closed_.reset();
  Header& start = header();
  start.capacity = capacity_ = std::min(capacity, kMostMessages);
  start.end = bytes_ - kFirstItem;
  start.sequence_in = start.sequence_out = start.sequence_out_ahead = start.limit = 0;
  start.front = start.tail = start.front_ahead = kFirstItem;
}

}  // namespace mxrec::channels
