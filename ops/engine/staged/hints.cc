#include "engine/staged/hints.h"

#include <algorithm>
#include <map>
#include <utility>

namespace mxrec::staged {
namespace {

// Ascend's plug-in keeps a pipeline up to 128 batches ahead, and programs prefetch 100 more.
constexpr size_t kMostQueuedHints = 1024;
constexpr size_t kMostQueuedBytes = size_t{256} << 20;
constexpr int kMostPasses = 8;
constexpr size_t kReadAheadDepth = 6;

struct Listeners {
  ForkSafeMutex mutex;
  std::multimap<const Table*, HintQueue*> queues;
};

}  // namespace

void Hint(Table& table, const Key* keys, const int32_t* counts, size_t n) {
  Listeners& listeners = OnePerProcess<Listeners>();
  const auto is_heard = [&] {
    std::lock_guard lock(listeners.mutex);
    return listeners.queues.count(&table) != 0;
  };
  if (!is_heard()) return table.ReadAhead(keys, n);
  const BatchKeys batch(Shared(std::vector(keys, keys + n)),
                        counts ? Shared(std::vector(counts, counts + n)) : Bytes());
  std::lock_guard lock(listeners.mutex);
  const auto [begin, end] = listeners.queues.equal_range(&table);
  for (auto entry = begin; entry != end; ++entry) entry->second->Add(batch);
}

HintQueue::HintQueue(const Table& table, std::function<void()> on_hint)
    : table_(table), on_hint_(std::move(on_hint)) {
  Listeners& listeners = OnePerProcess<Listeners>();
  std::lock_guard lock(listeners.mutex);
  listeners.queues.emplace(&table, this);
}

HintQueue::~HintQueue() {
  Listeners& listeners = OnePerProcess<Listeners>();
  std::lock_guard lock(listeners.mutex);
  const auto [begin, end] = listeners.queues.equal_range(&table_);
  const auto own = std::find_if(begin, end, [&](const auto& each) { return each.second == this; });
  if (own != end) listeners.queues.erase(own);
}

bool HintQueue::IsFull() const {
  return entries_.size() >= kMostQueuedHints || bytes_ >= kMostQueuedBytes;
}

void HintQueue::Add(const BatchKeys& batch) {
  {
    std::lock_guard lock(mutex_);
    if (IsFull()) return;
    entries_.push_back({batch});
    bytes_ += batch.bytes();
  }
  on_hint_();
}

std::optional<BatchKeys> HintQueue::Next() {
  std::lock_guard lock(mutex_);
  for (const Entry& entry : entries_) {
    if (entry.passed == 0) return entry.batch;
  }
  return std::nullopt;
}

std::vector<BatchKeys> HintQueue::TakeUnread() {
  std::vector<BatchKeys> unread;
  std::lock_guard lock(mutex_);
  size_t depth = 0;
  for (Entry& entry : entries_) {
    if (entry.passed != 0) continue;
    if (!std::exchange(entry.is_read, true)) unread.push_back(entry.batch);
    if (++depth == kReadAheadDepth) break;
  }
  return unread;
}

void HintQueue::Use(const BatchKeys& batch) {
  std::lock_guard lock(mutex_);
  const auto is_it = [&](const Entry& entry) { return entry.batch.HasKeysOf(batch); };
  // The likely one comes first: an input that has restarted may have left the same batch before it.
  auto used = std::find_if(entries_.begin(), entries_.end(),
                           [](const Entry& entry) { return entry.passed == 0; });
  if (used == entries_.end() || !is_it(*used)) {
    used = std::find_if(entries_.begin(), entries_.end(), is_it);
  }
  if (used != entries_.end()) {
    for (auto earlier = entries_.begin(); earlier != used; ++earlier) ++earlier->passed;
    bytes_ -= used->batch.bytes();
    entries_.erase(used);
  } else if (IsFull()) {
    // They may all be of an input that has restarted, and keep out the hints of the new one.
    for (Entry& entry : entries_) entry.passed = kMostPasses;
  }
  for (; !entries_.empty() && entries_.front().passed >= kMostPasses; entries_.pop_front()) {
    bytes_ -= entries_.front().batch.bytes();
  }
}

}  // namespace mxrec::staged
