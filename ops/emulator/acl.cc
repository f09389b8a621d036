// A stand-in for CANN's libraries, with acltdt's C interface, for the emulated card. It shares no
// code with the engine, so that the engine's loader and calls are what is tested.
//
// Where the real one would corrupt memory, this one refuses the call and counts a misuse.

#include <pthread.h>

#include <algorithm>
#include <chrono>
#include <condition_variable>
#include <cstdint>
#include <cstdlib>
#include <cstring>
#include <deque>
#include <map>
#include <memory>
#include <mutex>
#include <new>
#include <set>
#include <string>
#include <vector>

namespace {

constexpr int kInvalidParameter = 100000, kUninitialized = 100001, kRepeatedInit = 100002;
constexpr int kInvalidDevice = 107001, kOutOfMemory = 200000, kUnsupported = 200006;
constexpr int kQueueEmpty = 207013, kQueueFull = 207014;
constexpr int kNeverCreated = 1, kDestroyed = 2;  // Of the card's side alone.
constexpr int kTensor = 0, kAbnormal = 2;
constexpr int32_t kDevices = 64;

struct Item {
  int kind, type;
  std::vector<int64_t> dims;
  char* data;
  size_t bytes;
};

// As it travels: the items' bytes lie end to end.
struct Packet {
  std::vector<Item> items;
  std::unique_ptr<char[]> buffer;
  size_t bytes = 0;
};

struct Dataset {
  std::vector<Item*> added;
  Packet received;
};

struct Queue {
  size_t capacity;
  std::deque<Packet> packets;
  std::condition_variable changed;
  int host_waiters = 0;
  bool is_destroyed = false;
};

using Address = std::pair<uint32_t, std::string>;
using Lock = std::unique_lock<std::mutex>;

struct State {
  std::mutex mutex;
  std::condition_variable created;
  bool is_initialized = false;
  std::set<uint32_t> devices;
  std::map<Address, std::shared_ptr<Queue>> queues;
  std::map<void*, std::unique_ptr<Dataset>> datasets;
  std::map<void*, std::unique_ptr<Item>> made_items;
  std::set<void*> received_items, pinned, registered;
  int64_t misuses = 0;
};

// Threads may outlive main. A forked child has no card.
State& TheState() {
  static State* state = [] {
    pthread_atfork(nullptr, nullptr, [] { state = new State; });
    return new State;
  }();
  return *state;
}

// Runs one call of the interface, under the lock. No exception may cross into C.
template <typename Result, typename Body>
Result Entered(Result out_of_memory, Body body) {
  State& state = TheState();
  try {
    Lock lock(state.mutex);
    return body(state, lock);
  } catch (const std::bad_alloc&) {
    return out_of_memory;
  }
}

template <typename Result = int>
Result Misuse(State& state, Result result = kInvalidParameter) {
  ++state.misuses;
  return result;
}

auto FindQueue(State& state, void* handle) {
  return std::find_if(state.queues.begin(), state.queues.end(),
                      [&](const auto& entry) { return entry.second.get() == handle; });
}

template <typename Body>
int OnChannel(void* handle, Body body) {
  return Entered(kOutOfMemory, [&](State& state, Lock& lock) -> int {
    const auto found = FindQueue(state, handle);
    if (found == state.queues.end()) return Misuse(state);
    const std::shared_ptr<Queue> queue = found->second;
    return body(state, lock, *queue);
  });
}

template <typename Result, typename Body>
Result OnDataset(void* handle, Result failure, Body body) {
  return Entered(failure, [&](State& state, Lock&) -> Result {
    if (state.datasets.count(handle) == 0) return Misuse(state, failure);
    return body(state, *static_cast<Dataset*>(handle));
  });
}

template <typename Result, typename Body>
Result OnItem(void* handle, Result failure, Body body) {
  return Entered(failure, [&](State& state, Lock&) -> Result {
    if (state.made_items.count(handle) + state.received_items.count(handle) == 0) {
      return Misuse(state, failure);
    }
    return body(*static_cast<Item*>(handle));
  });
}

template <typename IsReady>
bool Wait(std::condition_variable& changed, Lock& lock, int32_t timeout, IsReady is_ready) {
  if (timeout >= 0) return changed.wait_for(lock, std::chrono::milliseconds(timeout), is_ready);
  changed.wait(lock, is_ready);
  return true;
}

void ForgetReceived(State& state, Dataset& dataset) {
  for (Item& item : dataset.received.items) state.received_items.erase(&item);
  // Whoever still reads the buffer must not find the old message there. It is the allocator's next.
  volatile char* old = dataset.received.buffer.get();
  std::fill_n(old, std::min<size_t>(dataset.received.bytes, 256), '\xa5');
  dataset.received = {};
}

int Push(State& state, Lock& lock, Queue& queue, void* handle, int32_t timeout) {
  const auto has_room = [&] { return queue.is_destroyed || queue.packets.size() < queue.capacity; };
  if (!Wait(queue.changed, lock, timeout, has_room)) return kQueueFull;
  if (queue.is_destroyed) return kDestroyed;
  if (state.datasets.count(handle) == 0) return Misuse(state);
  Packet packet;
  for (Item* item : static_cast<Dataset*>(handle)->added) {
    if (state.made_items.count(item) == 0) return Misuse(state);
    packet.items.push_back(*item);
    packet.bytes += item->bytes;
  }
  if (packet.items.empty()) return Misuse(state);
  packet.buffer.reset(new char[packet.bytes]);
  char* next = packet.buffer.get();
  for (Item& item : packet.items) {
    std::copy_n(item.data, item.bytes, next);
    item.data = item.bytes == 0 ? nullptr : next;
    next += item.bytes;
  }
  queue.packets.push_back(std::move(packet));
  queue.changed.notify_all();
  return 0;
}

int Pop(State& state, Lock& lock, Queue& queue, void* handle, int32_t timeout) {
  const auto has_packet = [&] { return queue.is_destroyed || !queue.packets.empty(); };
  if (!Wait(queue.changed, lock, timeout, has_packet)) return kQueueEmpty;
  if (queue.is_destroyed) return kDestroyed;
  if (state.datasets.count(handle) == 0) return Misuse(state);
  Dataset& dataset = *static_cast<Dataset*>(handle);
  if (!dataset.added.empty()) return Misuse(state, kUnsupported);
  ForgetReceived(state, dataset);
  dataset.received = std::move(queue.packets.front());
  queue.packets.pop_front();
  for (Item& item : dataset.received.items) state.received_items.insert(&item);
  queue.changed.notify_all();
  return 0;
}

int MoveOnHost(decltype(Push) move, void* channel, void* dataset, int32_t timeout) {
  return OnChannel(channel, [&](State& state, Lock& lock, Queue& queue) {
    if (timeout < -1) return Misuse(state);
    ++queue.host_waiters;
    const auto leave = [](Queue* left) { --left->host_waiters; };
    const std::unique_ptr<Queue, decltype(leave)> waiting(&queue, leave);
    return move(state, lock, queue, dataset, timeout);
  });
}

int MoveOnCard(decltype(Push) move, uint32_t device, const char* name, void* dataset,
               int32_t timeout) {
  return Entered(kOutOfMemory, [&](State& state, Lock& lock) {
    const Address address(device, name);
    const auto exists = [&] { return state.queues.count(address) != 0; };
    if (!Wait(state.created, lock, timeout, exists)) return kNeverCreated;
    const std::shared_ptr<Queue> queue = state.queues[address];
    return move(state, lock, *queue, dataset, timeout);
  });
}

}  // namespace

extern "C" {

int aclInit(const char*) {
  return Entered(kOutOfMemory, [](State& state, Lock&) {
    const bool was_initialized = state.is_initialized;
    state.is_initialized = true;
    return was_initialized ? kRepeatedInit : 0;
  });
}

int aclrtSetDevice(int32_t device) {
  return Entered(kOutOfMemory, [&](State& state, Lock&) {
    if (!state.is_initialized) return Misuse(state, kUninitialized);
    if (device < 0 || device >= kDevices) return kInvalidDevice;
    state.devices.insert(device);
    return 0;
  });
}

void* acltdtCreateChannelWithCapacity(uint32_t device, const char* name, size_t capacity) {
  return Entered<void*>(nullptr, [&](State& state, Lock&) -> void* {
    if (state.devices.count(device) == 0 || name == nullptr || std::strlen(name) > 127 ||
        capacity < 2 || capacity > 8192 || state.queues.count({device, name}) != 0) {
      return nullptr;
    }
    const auto queue = std::make_shared<Queue>();
    queue->capacity = capacity;
    state.queues[{device, name}] = queue;
    state.created.notify_all();
    return queue.get();
  });
}

// As on A2 and later.
void* acltdtCreateChannel(uint32_t, const char*) { return nullptr; }

int acltdtDestroyChannel(void* channel) {
  return OnChannel(channel, [&](State& state, Lock&, Queue& queue) {
    if (queue.host_waiters != 0) return Misuse(state);
    queue.is_destroyed = true;
    queue.changed.notify_all();
    state.queues.erase(FindQueue(state, channel));
    return 0;
  });
}

// It wakes nobody, whatever the manual says.
int acltdtStopChannel(void* channel) {
  return OnChannel(channel, [](State&, Lock&, Queue&) { return 0; });
}

int acltdtCleanChannel(void* channel) {
  return OnChannel(channel, [](State&, Lock&, Queue& queue) {
    queue.packets.clear();
    queue.changed.notify_all();
    return 0;
  });
}

int acltdtQueryChannelSize(void* channel, size_t* size) {
  return OnChannel(channel, [&](State& state, Lock&, Queue& queue) {
    if (size == nullptr) return Misuse(state);
    *size = queue.packets.size();
    return 0;
  });
}

int acltdtSendTensor(void* channel, void* dataset, int32_t timeout) {
  return MoveOnHost(Push, channel, dataset, timeout);
}

int acltdtReceiveTensor(void* channel, void* dataset, int32_t timeout) {
  return MoveOnHost(Pop, channel, dataset, timeout);
}

void* acltdtCreateDataset() {
  return Entered<void*>(nullptr, [](State& state, Lock&) {
    auto dataset = std::make_unique<Dataset>();
    void* handle = dataset.get();
    state.datasets[handle] = std::move(dataset);
    return handle;
  });
}

int acltdtDestroyDataset(void* handle) {
  return OnDataset(handle, kInvalidParameter, [&](State& state, Dataset& dataset) {
    ForgetReceived(state, dataset);
    state.datasets.erase(handle);
    return 0;
  });
}

int acltdtAddDataItem(void* handle, void* item) {
  return OnDataset(handle, kInvalidParameter, [&](State& state, Dataset& dataset) {
    if (state.made_items.count(item) == 0) return Misuse(state);
    if (!dataset.received.items.empty()) return Misuse(state, kUnsupported);
    dataset.added.push_back(static_cast<Item*>(item));
    return 0;
  });
}

size_t acltdtGetDatasetSize(void* handle) {
  return OnDataset<size_t>(handle, 0, [](State&, Dataset& dataset) {
    return dataset.added.size() + dataset.received.items.size();
  });
}

void* acltdtGetDataItem(void* handle, size_t index) {
  return OnDataset<void*>(handle, nullptr, [&](State&, Dataset& dataset) -> void* {
    if (index < dataset.added.size()) return dataset.added[index];
    return index < dataset.received.items.size() ? &dataset.received.items[index] : nullptr;
  });
}

// The item borrows `data` until it is sent.
void* acltdtCreateDataItem(int kind, const int64_t* dims, size_t rank, int type, void* data,
                           size_t bytes) {
  return Entered<void*>(nullptr, [&](State& state, Lock&) -> void* {
    const bool is_type = type >= 0 && type <= 13 && type != 5;
    if ((dims == nullptr) != (rank == 0) || rank > 128 || !is_type || kind < kTensor ||
        kind > kAbnormal || (data == nullptr && bytes != 0) ||
        (kind != kTensor && (rank != 0 || data != nullptr))) {
      return Misuse<void*>(state, nullptr);
    }
    auto item = std::make_unique<Item>(
        Item{kind, type, {dims, dims + rank}, static_cast<char*>(data), bytes});
    void* handle = item.get();
    state.made_items[handle] = std::move(item);
    return handle;
  });
}

// A received item belongs to its dataset.
int acltdtDestroyDataItem(void* item) {
  return Entered(kOutOfMemory, [&](State& state, Lock&) {
    return state.made_items.erase(item) == 1 ? 0 : Misuse(state);
  });
}

int acltdtGetTensorTypeFromItem(void* handle) {
  return OnItem(handle, -1, [](Item& item) { return item.kind; });
}

int acltdtGetDataTypeFromItem(void* handle) {
  return OnItem(handle, -1, [](Item& item) { return item.type; });
}

void* acltdtGetDataAddrFromItem(void* handle) {
  return OnItem<void*>(handle, nullptr, [](Item& item) { return item.data; });
}

size_t acltdtGetDataSizeFromItem(void* handle) {
  return OnItem<size_t>(handle, 0, [](Item& item) { return item.bytes; });
}

size_t acltdtGetDimNumFromItem(void* handle) {
  return OnItem<size_t>(handle, 0, [](Item& item) { return item.dims.size(); });
}

int acltdtGetDimsFromItem(void* handle, int64_t* dims, size_t rank) {
  return OnItem(handle, kInvalidParameter, [&](Item& item) {
    if ((dims == nullptr) != (rank == 0) || rank < item.dims.size()) return Misuse(TheState());
    std::copy(item.dims.begin(), item.dims.end(), dims);
    return 0;
  });
}

// Shared memory. The emulated card sees the host's addresses.

const char* aclrtGetSocName() {
  const char* chosen = std::getenv("MXREC_EMULATE_CHIP");
  return chosen != nullptr ? chosen : "Ascend910B1";
}

int aclrtMallocHost(void** memory, size_t bytes) {
  return Entered(kOutOfMemory, [&](State& state, Lock&) {
    if (memory == nullptr || bytes == 0) return Misuse(state);
    if ((*memory = std::malloc(bytes)) == nullptr) return kOutOfMemory;
    state.pinned.insert(*memory);
    return 0;
  });
}

int aclrtFreeHost(void* memory) {
  return Entered(kOutOfMemory, [&](State& state, Lock&) {
    if (state.registered.count(memory) != 0 || state.pinned.erase(memory) == 0)
      return Misuse(state);
    std::free(memory);
    return 0;
  });
}

// Flag 1 is for memory from aclrtMallocHost, and 3 for any other.
int halHostRegister(void* memory, uint64_t bytes, uint32_t flag, uint32_t device, void** address) {
  return Entered(kOutOfMemory, [&](State& state, Lock&) {
    if (memory == nullptr || bytes == 0 || address == nullptr || state.devices.count(device) == 0 ||
        flag != (state.pinned.count(memory) != 0 ? 1 : 3) ||
        !state.registered.insert(memory).second) {
      return Misuse(state);
    }
    *address = memory;
    return 0;
  });
}

int halHostUnregister(void* memory, uint32_t) {
  return Entered(kOutOfMemory, [&](State& state, Lock&) {
    return state.registered.erase(memory) == 1 ? 0 : Misuse(state);
  });
}

// What CANN has no function for: the card's side of a channel, and counts for tests.

int emulatedCardRead(uint32_t device, const char* name, void* dataset, int32_t timeout) {
  return MoveOnCard(Pop, device, name, dataset, timeout);
}

int emulatedCardWrite(uint32_t device, const char* name, void* dataset, int32_t timeout) {
  return MoveOnCard(Push, device, name, dataset, timeout);
}

int64_t emulatedMisuses() {
  return Entered<int64_t>(-1, [](State& state, Lock&) { return state.misuses; });
}

int64_t emulatedLiveHandles() {
  return Entered<int64_t>(-1, [](State& state, Lock&) {
    return state.queues.size() + state.datasets.size() + state.made_items.size() +
           state.pinned.size() + state.registered.size();
  });
}

}  // extern "C"
