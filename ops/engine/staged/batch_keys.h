#pragma once

#include <algorithm>
#include <memory>
#include <vector>

#include "engine/base/bytes.h"
#include "engine/base/keys.h"
#include "engine/table/clock.h"

namespace mxrec::staged {

// `values`, as memory that can be shared.
template <typename T>
Bytes Shared(std::vector<T> values) {
  const auto owner = std::make_shared<std::vector<T>>(std::move(values));
  return Bytes::Lent(owner->data(), owner->size() * sizeof(T), owner);
}

// One group's unique keys in one batch. Copies share its memory.
class BatchKeys {
 public:
  BatchKeys() = default;
  // `counts` are int32, and may be empty. `times` are int64.
  BatchKeys(Bytes keys, Bytes counts, Bytes times = {})
      : keys_(std::move(keys)), counts_(std::move(counts)), times_(std::move(times)) {
    size_ = padded_size();
    while (size_ > 0 && this->keys()[size_ - 1] == kNoKey) --size_;
  }

  size_t size() const { return size_; }  // Without the kNoKey at the end.
  size_t padded_size() const { return keys_.size / sizeof(Key); }
  size_t bytes() const { return keys_.size + counts_.size; }
  const Key* keys() const { return keys_.as<Key>(); }
  bool has_counts() const { return counts_.size >= size_ * sizeof(int32_t); }
  const int32_t* counts() const { return has_counts() ? counts_.as<int32_t>() : nullptr; }
  int64_t Time() const { return TimeOf(times_.as<int64_t>(), times_.size / sizeof(int64_t)); }
  BatchKeys WithTimes(Bytes times) const { return {keys_, counts_, std::move(times)}; }

  bool HasKeysOf(const BatchKeys& other) const { return Same(keys(), other.keys(), other.size_); }
  bool HasCountsOf(const BatchKeys& other) const {
    return has_counts() == other.has_counts() &&
           (!has_counts() || Same(counts(), other.counts(), other.size_));
  }

 private:
  template <typename T>
  bool Same(const T* own, const T* others, size_t n) const {
    return size_ == n && (own == others || std::equal(own, own + n, others));
  }

  Bytes keys_, counts_, times_;
  size_t size_ = 0;
};

}  // namespace mxrec::staged
