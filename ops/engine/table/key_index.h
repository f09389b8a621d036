#pragma once

#include <algorithm>
#include <cstdint>
#include <vector>

#include "engine/base/keys.h"
#include "engine/base/pages.h"
#include "engine/table/location.h"

namespace mxrec {

// Maps keys to 32-bit values, with a dirty bit for each, in about 22 bytes a key.
//
// It is an extendible hash table: a directory of 64 KiB segments, each of which splits alone when
// it fills, so growth never rehashes more than 4,096 keys at once or holds two copies of anything.
// A probe reads one cache line as a rule.
//
// Const methods and FindAndSetDirty may run on several threads at once; the rest need exclusion.
class KeyIndex {
 public:
  // An index that expects many keys is in huge pages from the start.
  explicit KeyIndex(size_t expected_keys = 0);

  size_t size() const { return size_; }
  size_t bytes() const;

  // kNowhere for a key that is absent, and for kNoKey.
  Location Find(Key key) const;
  void Find(const Key* keys, size_t n, Location* values) const;
  // As Find, and sets the dirty bits of the keys that it finds.
  void FindAndSetDirty(const Key* keys, size_t n, Location* values);

  // `key` is absent and is not kNoKey. It starts out dirty. On a throw nothing has changed.
  void Insert(Key key, Location value);
  // `key` is present. Set keeps its dirty bit. Neither throws.
  void Set(Key key, Location value);
  void Erase(Key key);

  void Prefetch(Key key) const {
    __builtin_prefetch(Home(Hash(key)));
    asm volatile("");  // Or GCC finds that a function which only prefetches has no effect.
  }
  void ClearDirtyBits();

  // Calls `visit(key, value, is_dirty)` for every key. `visit` may Set, but not Insert or Erase.
  template <typename Visit>
  void ForEach(Visit visit) const {
    for (size_t segment = 0; segment < segments(); ++segment) ForEachIn(segment, visit);
  }
  // The same for one of its segments, which has at most 5,120 keys.
  size_t segments() const { return segments_.size(); }
  template <typename Visit>
  void ForEachIn(size_t segment, Visit&& visit) const {
    const Bucket* const buckets = segments_[segment].buckets;
    // A stride, because keys in bucket order would pile up in an index that they are copied to.
    for (size_t i = 0; i < kBuckets; ++i) {
      __builtin_prefetch(&buckets[(i + 8) * kVisitStride % kBuckets]);
      const Bucket& bucket = buckets[i * kVisitStride % kBuckets];
      for (int slot = 0; slot < kSlots; ++slot) {
        if (bucket.keys[slot] == kNoKey) continue;
        visit(bucket.keys[slot], bucket.values[slot], (bucket.dirty_bits >> slot & 1) != 0);
      }
    }
  }

 private:
  static constexpr int kSlots = 5;
  static constexpr size_t kBuckets = 1024;
  static constexpr size_t kVisitStride = 389;
  static constexpr uint32_t kSegmentKeys = 4096;

  struct alignas(64) Bucket {
    Key keys[kSlots];
    Location values[kSlots];
    uint16_t dirty_bits;
    uint16_t passed;  // Keys that found this bucket full and went on; a probe stops at 0.

    unsigned Match(Key key) const;  // One bit for each slot that holds `key`.
  };
  struct Segment {
    Bucket* buckets;
    uint32_t keys;
    int depth;
  };
  struct Found {
    Bucket* bucket;  // Null if the key is absent.
    int slot;
  };

  static uint64_t Hash(Key key) { return Mix64(static_cast<uint64_t>(key)); }
  // 32 bits whose density falls by half from one end of their range to the other. Segments thus
  // fill at different rates, and the load stays level where uniform bits would make it swing.
  static uint64_t SkewedBits(uint64_t hash) {
    const uint64_t x = hash >> 32;
    return (2 * x + (x * x >> 32)) * 0x55555555 >> 32;
  }
  size_t Entry(uint64_t hash) const { return SkewedBits(hash) >> (32 - depth_); }
  Bucket* Home(uint64_t hash) const { return directory_[Entry(hash)] + hash % kBuckets; }

  static Found Probe(Bucket* home, Key key);
  static void Put(Segment& segment, Key key, Location value, bool is_dirty);
  template <bool kSetsDirty>
  void FindMany(const Key* keys, size_t n, Location* values) const;
  Bucket* NewBuckets();
  void Split(size_t entry);

  int depth_ = 0;
  size_t size_ = 0;
  std::vector<Bucket*> directory_;
  std::vector<uint32_t> segment_of_;  // Parallel to `directory_`, which probes read alone.
  std::vector<Segment> segments_;
  std::vector<Pages> arenas_;
  size_t arena_used_bytes_ = 0;
};

}  // namespace mxrec
