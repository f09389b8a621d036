#include "engine/math/dedup.h"

#include <algorithm>

#include "engine/base/error.h"

namespace mxrec {
namespace {

constexpr size_t kBlock = 256;
constexpr size_t kMostKeys = size_t{1} << 29;

}  // namespace

uint32_t Dedup::SlotOf(Key key) const {
  uint64_t x = static_cast<uint64_t>(key) * 0x9e3779b97f4a7c15ULL;
  x = (x ^ (x >> 32)) * 0xd6e8feb86659fd93ULL;
  return static_cast<uint32_t>(x >> shift_);
}

void Dedup::Begin(size_t most_keys) {
  if (most_keys > kMostKeys) {
    Fail(Code::kInvalidArgument, "One step looks up ", most_keys, " keys in one table, and ",
         kMostKeys, " is the most. Use smaller batches.");
  }
  // The last batch is the best guess at how many keys of this one are distinct.
  const size_t expected = std::min(size_, most_keys);
  size_ = 0;
  Resize(expected + kBlock);
}

// Collisions are mispredicted branches, so the slots stay under a third full.
void Dedup::Resize(size_t keys) {
  int bits = 10;
  while ((size_t{1} << bits) < 3 * keys) ++bits;
  const uint32_t mask = (uint32_t{1} << bits) - 1;
  keys_.resize(std::max<size_t>(keys_.size(), mask / 3 + 1));
  slots_.assign(size_t{mask} + 1, -1);
  shift_ = 64 - bits;
  for (size_t index = 0; index < size_; ++index) {
    uint32_t slot = SlotOf(keys_[index]);
    while (slots_[slot] >= 0) slot = (slot + 1) & mask;
    slots_[slot] = static_cast<int32_t>(index);
  }
}

void Dedup::Add(const Key* keys, size_t n, int32_t* inverse_indices) {
  uint32_t homes[kBlock];
  for (size_t begin = 0; begin < n; begin += kBlock) {
    const size_t block = std::min(kBlock, n - begin);
    if (3 * (size_ + block) > slots_.size()) Resize(size_ + block);
    int32_t* slots = slots_.data();
    Key* unique = keys_.data();
    const auto mask = static_cast<uint32_t>(slots_.size() - 1);
    for (size_t i = 0; i < block; ++i) {
      homes[i] = SlotOf(keys[begin + i]);
      __builtin_prefetch(slots + homes[i]);
    }
    // Whether a key is new cannot be predicted, so nothing branches on it: the key is written at
    // the next index first, and an empty slot stands for that index.
    auto size = static_cast<uint32_t>(size_);
    for (size_t i = 0; i < block; ++i) {
      const Key key = keys[begin + i];
      unique[size] = key;
      uint32_t slot = homes[i];
      uint32_t index = std::min(static_cast<uint32_t>(slots[slot]), size);
      while (unique[index] != key) {
        slot = (slot + 1) & mask;
        index = std::min(static_cast<uint32_t>(slots[slot]), size);
      }
      slots[slot] = inverse_indices[begin + i] = static_cast<int32_t>(index);
      size += index == size;
    }
    size_ = size;
  }
}

void CountOccurrences(const int32_t* inverse_indices, size_t n, int32_t* counts) {
  for (size_t i = 0; i < n; ++i) ++counts[inverse_indices[i]];
}

}  // namespace mxrec
