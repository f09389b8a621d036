#pragma once

#include <cstdint>
#include <vector>

#include "engine/base/keys.h"

namespace mxrec {

// Numbers distinct keys in the order that they first occur. kNoKey is a key like any other here.
// One object serves many batches, and keeps its memory between them. Not thread-safe.
class Dedup {
 public:
  // Forgets the keys. At most `most_keys` will be added, repeats included.
  void Begin(size_t most_keys);
  // Fills `inverse_indices` [n] with each key's number.
  void Add(const Key* keys, size_t n, int32_t* inverse_indices);

  size_t size() const { return size_; }
  const Key* keys() const { return keys_.data(); }

 private:
  void Resize(size_t keys);
  uint32_t SlotOf(Key key) const;

  std::vector<Key> keys_;
  std::vector<int32_t> slots_;  // Open addressing over indices into `keys_`; -1 is empty.
  int shift_ = 0;
  size_t size_ = 0;
};

// Adds one to `counts[index]` for each index.
void CountOccurrences(const int32_t* inverse_indices, size_t n, int32_t* counts);

}  // namespace mxrec
