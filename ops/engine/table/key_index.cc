#include "engine/table/key_index.h"

#include <utility>

#include "engine/base/error.h"
#include "engine/base/select.h"
#include "engine/math/vector.h"

namespace mxrec {
namespace {

constexpr size_t kProbeBlock = 2048;
constexpr size_t kKeysOfHugePage = 100000;
// Hashed keys need about two directory entries a segment. Only keys made to collide need more.
constexpr size_t kMostEntriesPerSegment = 4096;

}  // namespace

inline unsigned KeyIndex::Bucket::Match(Key key) const {
  unsigned slots = 0;
#pragma GCC unroll 5
  for (int slot = 0; slot < kSlots; ++slot) slots |= unsigned{keys[slot] == key} << slot;
  return slots;
}

KeyIndex::KeyIndex(size_t expected_keys) {
  if (expected_keys >= kKeysOfHugePage) arenas_.emplace_back(kHugePageBytes);
  segments_.push_back({NewBuckets(), 0, 0});
  directory_.push_back(segments_[0].buckets);
  segment_of_.push_back(0);
}

size_t KeyIndex::bytes() const {
  return segments_.size() * (kBuckets * sizeof(Bucket) + sizeof(Segment)) +
         directory_.size() * (sizeof(Bucket*) + sizeof(uint32_t));
}

inline KeyIndex::Found KeyIndex::Probe(Bucket* home, Key key) {
  Bucket* bucket = home;
  for (size_t distance = 1;; ++distance) {
    if (const unsigned match = bucket->Match(key)) return {bucket, __builtin_ctz(match)};
    if (bucket->passed == 0 || distance == kBuckets) return {nullptr, 0};
    const size_t first = Hash(key) % kBuckets;
    bucket = home - first + (first + distance) % kBuckets;
  }
}

Location KeyIndex::Find(Key key) const {
  if (key == kNoKey) return kNowhere;
  const Found found = Probe(Home(Hash(key)), key);
  return found.bucket != nullptr ? found.bucket->values[found.slot] : kNowhere;
}

// Whether a key is in its first bucket cannot be predicted, and to go on at once would wait for
// memory. So a round looks at one bucket for each key, with no branch, and lists those that go on.
template <bool kSetsDirty>
void KeyIndex::FindMany(const Key* keys, size_t n, Location* values) const {
  Bucket* buckets[kProbeBlock];
  uint16_t open[kProbeBlock], still_open[kProbeBlock];
  for (; n > 0; keys += kProbeBlock, values += kProbeBlock, n -= std::min(n, kProbeBlock)) {
    const auto goes_on = [&](size_t i, Bucket& bucket) -> bool {
      const unsigned match = keys[i] != kNoKey ? bucket.Match(keys[i]) : 0;
      const Location absent = -Location{match == 0};
      values[i] = bucket.values[__builtin_ctz(match | 1 << (kSlots - 1))] | absent;
      if (kSetsDirty && (match & ~__atomic_load_n(&bucket.dirty_bits, __ATOMIC_RELAXED)) != 0) {
        __atomic_fetch_or(&bucket.dirty_bits, match, __ATOMIC_RELAXED);
      }
      return (match == 0) & (bucket.passed != 0);
    };
    const size_t block = std::min(n, kProbeBlock);
    for (size_t i = 0; i < block; ++i) buckets[i] = Home(Hash(keys[i]));
    const auto prefetch = [&](size_t i) MXREC_INLINE { __builtin_prefetch(buckets[i]); };
    size_t waiting = Select(block, open, [&](size_t i) {
      InBursts<kBurst>(i, block, prefetch);
      return goes_on(i, *buckets[i]);
    });
    for (size_t distance = 1; waiting > 0 && distance < kBuckets; ++distance) {
      for (size_t j = 0; j < waiting; ++j) {
        Bucket*& bucket = buckets[open[j]];
        const bool wraps = (Hash(keys[open[j]]) + distance) % kBuckets == 0;
        __builtin_prefetch(bucket = wraps ? bucket - (kBuckets - 1) : bucket + 1);
      }
      waiting = Select(waiting, still_open,
                       [&](size_t j) { return goes_on(open[j], *buckets[open[j]]); });
      for (size_t j = 0; j < waiting; ++j) open[j] = open[still_open[j]];
    }
  }
}

void KeyIndex::Find(const Key* keys, size_t n, Location* values) const {
  FindMany<false>(keys, n, values);
}

void KeyIndex::FindAndSetDirty(const Key* keys, size_t n, Location* values) {
  FindMany<true>(keys, n, values);
}

void KeyIndex::Put(Segment& segment, Key key, Location value, bool is_dirty) {
  for (size_t i = Hash(key);; ++i) {
    Bucket& bucket = segment.buckets[i % kBuckets];
    if (const unsigned empty = bucket.Match(kNoKey)) {
      const int slot = __builtin_ctz(empty);
      bucket.keys[slot] = key;
      bucket.values[slot] = value;
      bucket.dirty_bits |= uint16_t{is_dirty} << slot;
      ++segment.keys;
      return;
    }
    ++bucket.passed;
  }
}

void KeyIndex::Insert(Key key, Location value) {
  const uint64_t hash = Hash(key);
  while (segments_[segment_of_[Entry(hash)]].keys == kSegmentKeys) Split(Entry(hash));
  Put(segments_[segment_of_[Entry(hash)]], key, value, true);
  ++size_;
}

void KeyIndex::Set(Key key, Location value) {
  const Found found = Probe(Home(Hash(key)), key);
  found.bucket->values[found.slot] = value;
}

void KeyIndex::Erase(Key key) {
  const uint64_t hash = Hash(key);
  Segment& segment = segments_[segment_of_[Entry(hash)]];
  const Found found = Probe(Home(hash), key);
  for (size_t i = hash; &segment.buckets[i % kBuckets] != found.bucket; ++i) {
    --segment.buckets[i % kBuckets].passed;
  }
  found.bucket->keys[found.slot] = kNoKey;
  found.bucket->dirty_bits &= ~(1 << found.slot);
  --segment.keys;
  --size_;
}

void KeyIndex::ClearDirtyBits() {
  for (Segment& segment : segments_) {
    for (size_t i = 0; i < kBuckets; ++i) segment.buckets[i].dirty_bits = 0;
  }
}

// Arenas double up to a huge page, so that a small table stays small.
KeyIndex::Bucket* KeyIndex::NewBuckets() {
  constexpr size_t kBytes = kBuckets * sizeof(Bucket);
  if (arenas_.empty() || arena_used_bytes_ == arenas_.back().bytes()) {
    arenas_.emplace_back(arenas_.empty() ? kBytes
                                         : std::min(2 * arenas_.back().bytes(), kHugePageBytes));
    arena_used_bytes_ = 0;
  }
  Bucket* buckets = arenas_.back().as<Bucket>() + arena_used_bytes_ / sizeof(Bucket);
  arena_used_bytes_ += kBytes;
  for (size_t i = 0; i < kBuckets; ++i) std::fill_n(buckets[i].keys, kSlots, kNoKey);
  return buckets;
}

void KeyIndex::Split(size_t entry) {
  const uint32_t low = segment_of_[entry];
  if (segments_[low].depth == depth_) {
    if (depth_ == 32 || directory_.size() >= kMostEntriesPerSegment * segments_.size()) {
      Fail(Code::kInvalidArgument, "Over ", kSegmentKeys,
           " keys have nearly the same hash, which happens only to keys that were made for it. "
           "Pass them through another hash first.");
    }
    std::vector<Bucket*> directory(2 * directory_.size());
    std::vector<uint32_t> segment_of(directory.size());
    for (size_t i = 0; i < directory.size(); ++i) {
      directory[i] = directory_[i / 2];
      segment_of[i] = segment_of_[i / 2];
    }
    directory_.swap(directory);
    segment_of_.swap(segment_of);
    ++depth_;
    entry *= 2;
  }
  Bucket* const buckets = segments_[low].buckets;
  const std::vector<Bucket> old(buckets, buckets + kBuckets);
  const int depth = segments_[low].depth + 1;
  const auto high = static_cast<uint32_t>(segments_.size());
  segments_.push_back({NewBuckets(), 0, depth});

  const size_t half = size_t{1} << (depth_ - depth);
  const size_t first_high = entry / (2 * half) * (2 * half) + half;
  std::fill_n(&directory_[first_high], half, segments_[high].buckets);
  std::fill_n(&segment_of_[first_high], half, high);
  segments_[low] = {buckets, 0, depth};
  for (size_t i = 0; i < kBuckets; ++i) {
    std::fill_n(buckets[i].keys, kSlots, kNoKey);
    buckets[i].dirty_bits = buckets[i].passed = 0;
  }
  for (const Bucket& bucket : old) {
    for (int slot = 0; slot < kSlots; ++slot) {
      const Key key = bucket.keys[slot];
      if (key == kNoKey) continue;
      Put(segments_[segment_of_[Entry(Hash(key))]], key, bucket.values[slot],
          (bucket.dirty_bits >> slot & 1) != 0);
    }
  }
}

}  // namespace mxrec
