// A table that evicts when it is full. Which keys go depends on their history and the capacity
// alone, and never on where their records are.

#include <algorithm>
#include <limits>
#include <tuple>

#include "engine/base/error.h"
#include "engine/table/row_store.h"

namespace mxrec {
namespace {

// Finding the coldest keys takes a pass over all, so this part of the capacity goes at once.
constexpr size_t kPartsOfCapacity = 32;

// A key with no stamp is about to get the clock's. The hash favours no range of keys.
bool IsColder(const KeyHistory& a, const KeyHistory& b) {
  const auto order = [](const KeyHistory& entry) {
    const int64_t stamp =
        entry.stamp == kNoTime ? std::numeric_limits<int64_t>::max() : entry.stamp;
    return std::tuple(stamp, entry.count, Mix64(static_cast<uint64_t>(entry.key)));
  };
  return order(a) < order(b);
}

std::vector<Key> SortedDistinct(std::vector<Key> keys) {
  std::sort(keys.begin(), keys.end());
  keys.erase(std::unique(keys.begin(), keys.end()), keys.end());
  return keys;
}

}  // namespace

// Every key that was observed gets its room now, so the order of a step's plans does not matter.
void RowStore::MakeRoomForObserved() {
  const std::vector<Key> observed = std::exchange(observed_, {});
  step_keys_.insert(step_keys_.end(), observed.begin(), observed.end());
  if (size() + observed.size() <= static_cast<size_t>(config_.capacity())) return;
  std::vector<Location> locations(observed.size());
  index_.Find(observed.data(), observed.size(), locations.data());
  std::vector<Key> new_keys;
  for (size_t i = 0; i < observed.size(); ++i) {
    const Key key = observed[i];
    if (locations[i] == kNowhere && key != kNoKey && Admits(key)) new_keys.push_back(key);
  }
  MakeRoom(SortedDistinct(std::move(new_keys)).size(), step_keys_);
}

void RowStore::MakeRoomFor(const Key* keys, size_t n) {
  if (!config_.evicts_when_full) return;
  std::vector<Key> spared = SortedDistinct({keys, keys + n});
  const size_t new_keys = std::count_if(spared.begin(), spared.end(), [&](Key key) {
    return key != kNoKey && index_.Find(key) == kNowhere;
  });
  spared.insert(spared.end(), step_keys_.begin(), step_keys_.end());
  MakeRoom(new_keys, spared);
}

std::vector<Key> RowStore::CheckedSpared(size_t new_keys, const std::vector<Key>& in_use) const {
  std::vector<Key> spared = SortedDistinct(in_use);
  const auto is_held = [&](Key key) { return index_.Find(key) != kNowhere; };
  const size_t needed = new_keys + std::count_if(spared.begin(), spared.end(), is_held);
  if (needed <= static_cast<size_t>(config_.capacity())) return spared;
  Fail(Code::kResourceExhausted, "Table '", config_.name, "' has a capacity of ",
       config_.capacity(), config_.ranks > 1 ? " on this rank" : "", ", and needs ", needed,
       " keys at once, so evicting cannot make room. Raise its vocabulary sizes, or use smaller "
       "batches.");
}

void RowStore::MakeRoom(size_t new_keys, const std::vector<Key>& in_use) {
  const auto capacity = static_cast<size_t>(config_.capacity());
  if (size() + new_keys <= capacity) return;
  const std::vector<Key> spared = CheckedSpared(new_keys, in_use);
  const auto is_held = [&](Key key) { return index_.Find(key) != kNowhere; };
  const auto is_spared = [&](Key key) {
    return std::binary_search(spared.begin(), spared.end(), key);
  };
  const size_t part = new_keys > 0 ? capacity / kPartsOfCapacity : 0;
  const size_t most = std::min(capacity - new_keys, capacity - part);

  if (config_.eviction_threshold != kOff) {
    std::vector<Key> expired = key_stats_->OlderThan(config_.eviction_threshold);
    expired.erase(std::remove_if(expired.begin(), expired.end(), is_spared), expired.end());
    counters_.evicted_when_full += Drop(expired);
  }
  if (size() <= most) return;
  // A heap, with the warmest on top.
  const size_t wanted = size() - most;
  std::vector<KeyHistory> coldest;
  coldest.reserve(wanted + 1);
  key_stats_->Scan(Selection::kAll, [&](const KeyHistory* entries, size_t n) {
    for (const KeyHistory* entry = entries; entry != entries + n; ++entry) {
      if (coldest.size() == wanted && !IsColder(*entry, coldest.front())) continue;
      if (!is_held(entry->key) || is_spared(entry->key)) continue;
      coldest.push_back(*entry);
      std::push_heap(coldest.begin(), coldest.end(), IsColder);
      if (coldest.size() <= wanted) continue;
      std::pop_heap(coldest.begin(), coldest.end(), IsColder);
      coldest.pop_back();
    }
  });
  std::vector<Key> keys;
  for (const KeyHistory& entry : coldest) keys.push_back(entry.key);
  counters_.evicted_when_full += Drop(keys);
}

void RowStore::ForgetStamps() {
  if (!key_stats_) return;
  key_stats_->clock() = Clock(config_.name, config_.eviction_threshold);
  key_stats_->Scan(Selection::kAll, [&](const KeyHistory* entries, size_t n) {
    for (size_t i = 0; i < n; ++i) key_stats_->Put({entries[i].key, entries[i].count, kNoTime});
  });
}

}  // namespace mxrec
