#include "engine/table/key_index.h"

#include <gtest/gtest.h>

#include <random>
#include <unordered_map>

#include "engine/base/error.h"

namespace mxrec {
namespace {

TEST(KeyIndexTest, GrowthAndChurnMatchAPlainMap) {
  KeyIndex index;
  std::unordered_map<Key, Location> expected;
  std::mt19937_64 random(1);
  for (Location i = 0; i < 150000; ++i) {
    const Key key = static_cast<Key>(random() % 60000) << (i % 2 * 40);
    const auto entry = expected.find(key);
    ASSERT_EQ(index.Find(key), entry == expected.end() ? kNowhere : entry->second);
    if (entry == expected.end()) {
      index.Insert(key, expected[key] = i);
    } else if (random() % 2 == 0) {
      index.Set(key, entry->second = i);
    } else {
      index.Erase(key);
      expected.erase(entry);
    }
  }
  std::unordered_map<Key, Location> visited;
  index.ForEach([&](Key key, Location value, bool) { visited[key] = value; });
  EXPECT_EQ(visited, expected);
  EXPECT_EQ(index.size(), expected.size());
  EXPECT_EQ(index.Find(kNoKey), kNowhere);
  EXPECT_LT(index.bytes(), 26 * index.size());

  std::vector<Key> keys = {kNoKey};
  for (Key key = 0; key < 60000; ++key) keys.insert(keys.end(), {key, key << 40});
  std::vector<Location> values(keys.size());
  index.Find(keys.data(), keys.size(), values.data());
  for (size_t i = 0; i < keys.size(); ++i) {
    ASSERT_EQ(values[i], expected.count(keys[i]) ? expected[keys[i]] : kNowhere);
  }
}

TEST(KeyIndexTest, DirtyBitsSurviveSplits) {
  KeyIndex index;
  for (Key key = 0; key < 100; ++key) index.Insert(key, 0);
  index.ClearDirtyBits();
  const Key is_dirty = 42;
  Location value;
  index.FindAndSetDirty(&is_dirty, 1, &value);
  for (Key key = 100; key < 20000; ++key) index.Insert(key, 0);
  index.ForEach(
      [&](Key key, Location, bool is_dirty) { ASSERT_EQ(is_dirty, key == 42 || key >= 100); });
}

uint64_t Unmix64(uint64_t x) {
  x = (x ^ x >> 31 ^ x >> 62) * 0x319642b2d24d8ec3ULL;
  x = (x ^ x >> 27 ^ x >> 54) * 0x96de1b173f119089ULL;
  return x ^ x >> 30 ^ x >> 60;
}

TEST(KeyIndexTest, KeysWithOneHashAreRefusedBeforeMemoryRunsOut) {
  ASSERT_EQ(Mix64(Unmix64(12345)), 12345u);
  KeyIndex index;
  for (Location i = 0; i < 4096; ++i) index.Insert(static_cast<Key>(Unmix64(i)), i);
  EXPECT_THROW(index.Insert(static_cast<Key>(Unmix64(4096)), 0), Error);
  EXPECT_EQ(index.Find(static_cast<Key>(Unmix64(17))), 17u);
  EXPECT_LT(index.bytes(), size_t{1} << 23);
}

}  // namespace
}  // namespace mxrec
