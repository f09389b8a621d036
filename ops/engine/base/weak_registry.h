#pragma once

#include <atomic>
#include <cstdint>
#include <map>
#include <memory>
#include <vector>

#include "engine/base/fork.h"

namespace mxrec {

// Finds objects by a name that a tensor can carry. It owns none of them: an entry lasts as long as
// its object. Thread-safe. Make a process's one with `new`, since a session may close during exit.
template <typename T, typename Name = int64_t>
class WeakRegistry {
 public:
  // Registers `object` under the next number, from 1.
  int64_t Add(const std::shared_ptr<T>& object) {
    const int64_t number = ++last_number_;
    Put(number, object);
    return number;
  }

  // Replaces whatever had this name.
  void Put(const Name& name, const std::shared_ptr<T>& object) {
    std::lock_guard lock(mutex_);
    for (auto entry = entries_.begin(); entry != entries_.end();) {
      entry = entry->second.expired() ? entries_.erase(entry) : std::next(entry);
    }
    entries_[name] = object;
  }

  // Both give null if there is none. Take also removes the entry.
  std::shared_ptr<T> Find(const Name& name) {
    std::lock_guard lock(mutex_);
    const auto entry = entries_.find(name);
    return entry != entries_.end() ? entry->second.lock() : nullptr;
  }
  std::shared_ptr<T> Take(const Name& name) {
    std::lock_guard lock(mutex_);
    const auto entry = entries_.extract(name);
    return entry ? entry.mapped().lock() : nullptr;
  }

  std::vector<std::shared_ptr<T>> All() {
    std::vector<std::shared_ptr<T>> all;
    std::lock_guard lock(mutex_);
    for (const auto& entry : entries_) {
      if (auto object = entry.second.lock()) all.push_back(std::move(object));
    }
    return all;
  }

 private:
  std::atomic<int64_t> last_number_{0};
  ForkSafeMutex mutex_;
  std::map<Name, std::weak_ptr<T>> entries_;
};

}  // namespace mxrec
