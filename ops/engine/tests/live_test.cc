#include "engine/table/live.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <map>
#include <numeric>
#include <random>

#include "engine/base/parallel.h"
#include "engine/math/top_k.h"
#include "engine/table/keyed_table.h"

namespace mxrec {
namespace {

using RowsByKey = std::map<Key, std::vector<float>>;
using Found = std::pair<std::vector<float>, std::vector<Key>>;

// Few different values, so that scores tie, whose sums are rounded all the same.
std::vector<float> CoarseFloats(size_t n, std::mt19937& random) {
  std::vector<float> values(n);
  for (float& value : values) value = static_cast<float>(random() % 5) / 3 - 0.7f;
  return values;
}

Found BestByHand(const RowsByKey& rows, const std::vector<float>& queries, size_t dim, size_t k) {
  Found found;
  for (size_t first = 0; first < queries.size(); first += dim) {
    std::vector<std::pair<float, Key>> all;
    for (const auto& [key, row] : rows) {
      float score = 0;
      for (size_t c = 0; c < dim; ++c) score += row[c] * queries[first + c];
      all.emplace_back(-score, key);
    }
    std::sort(all.begin(), all.end());
    all.resize(k, {INFINITY, kNoKey});
    for (const auto& [score, key] : all) found.first.push_back(-score), found.second.push_back(key);
  }
  return found;
}

TEST(TopKTest, EveryVectorWidthGivesTheBitsOfAPlainLoop) {
  std::mt19937 random(1);
  for (const size_t dim : {1, 3, 4, 7, 8, 16, 21, 48}) {
    RowsByKey rows;
    std::vector<Key> keys;
    std::vector<const float*> pointers;
    while (keys.size() < 333) {
      const auto [entry, is_new] = rows.emplace(random() % 5000 + 1, CoarseFloats(dim, random));
      if (is_new) keys.push_back(entry->first), pointers.push_back(entry->second.data());
    }
    std::vector<float> queries = CoarseFloats(7 * dim, random);
    std::fill_n(queries.begin(), dim, 0.0f);
    for (const size_t k : {1, 10, 400}) {
      for (int lanes = 4; lanes <= TopK::WidestVector(); lanes *= 2) {
        TopK best({queries.data(), 7, dim}, k, lanes), other = best;
        best.Add(keys.data(), pointers.data(), 70);
        other.Add(keys.data() + 70, pointers.data() + 70, keys.size() - 70);
        best.Merge(other);
        Found found{std::vector<float>(7 * k), std::vector<Key>(7 * k)};
        best.Write(found.first.data(), found.second.data());
        ASSERT_EQ(found, BestByHand(rows, queries, dim, k)) << dim << " " << k << " " << lanes;
      }
    }
  }
}

TEST(TopKTest, SubnormalScoresTieWithZero) {
  const float query = 1e-20f, small = 1e-20f, negative = -1e-20f;
  const Key keys[] = {2, 1};
  const float* const rows[] = {&small, &negative};
  TopK best({&query, 1, 1}, 1);
  best.Add(keys, rows, 1);
  best.Add(keys + 1, rows + 1, 1);
  float score;
  Key key;
  best.Write(&score, &key);
  EXPECT_EQ(key, 1);
  EXPECT_EQ(score, 0);
}

// A table with only a cache, one with DDR, and one with SSD too, as on the host and on a device.
TEST(LiveTest, FollowsAMapInEveryTierOnSeveralThreads) {
  constexpr int64_t kDim = 5, kKeys = 9000, kBatch = 1500;
  SetThreads(3);
  for (int variant = 0; variant < 6; ++variant) {
    TableConfig config;
    const auto dtype = static_cast<DType>(variant % 3);
    config.layout = RecordLayout(kDim, dtype);
    config.layout.AddSlot("slot", 1, variant % 2 == 1);
    config.cache_rows = variant < 2 ? kKeys : kBatch;
    config.ddr_rows = variant < 2 ? 0 : variant < 4 ? kKeys : kBatch;
    config.ssd_rows = variant < 4 ? 0 : kKeys;
    config.ssd_directories = {testing::TempDir()};
    Table table(config);
    table.Reset();
    std::mt19937 random(variant);
    std::vector<Key> keys(kKeys);
    std::iota(keys.begin(), keys.end(), 0);
    RowsByKey expected;
    for (int turn = 0; turn < 4; ++turn) {
      std::shuffle(keys.begin(), keys.end(), random);
      std::vector<float> values(kBatch * kDim);
      std::vector<int32_t> targets(kBatch);
      const auto is_found = std::make_unique<bool[]>(kBatch);
      KeyedTable(table).LookUp(keys.data(), kBatch, values.data(), targets.data(), is_found.get());
      for (int64_t i = 0; i < kBatch; ++i) {
        const std::vector<float> row(&values[i * kDim], &values[i * kDim] + kDim);
        ASSERT_EQ(expected.try_emplace(keys[i], kDim).first->second, row);
      }
      const Key* assigned = &keys[kBatch / 2];
      values = CoarseFloats(kBatch * kDim, random);
      AssignRows(table, {assigned, {kBatch}, values.data(), {kBatch, kDim}, variant % 2 == 0});
      std::vector<std::byte> stored(kBatch * RowBytes(dtype, kDim));
      Narrow(dtype, values.data(), kBatch, kDim, stored.data());
      Widen(dtype, stored.data(), kBatch, kDim, values.data());
      for (int64_t i = 0; i < kBatch; ++i) {
        expected[assigned[i]].assign(&values[i * kDim], &values[i * kDim] + kDim);
      }
      std::shuffle(keys.begin(), keys.end(), random);
      size_t held = 0;
      for (int64_t i = 0; i < kBatch; ++i) held += expected.erase(keys[i]);
      ASSERT_EQ(RemoveKeys(table, keys.data(), kBatch), held);

      const ExportedRows all = ExportRows(table);
      ASSERT_EQ(all.size, expected.size());
      size_t i = 0;
      for (const auto& [key, row] : expected) {
        ASSERT_EQ(all.keys.as<Key>()[i], key);
        ASSERT_TRUE(std::equal(row.begin(), row.end(), all.rows.as<float>() + i++ * kDim));
      }
      const std::vector<float> queries = CoarseFloats(2 * kDim, random);
      Found found{std::vector<float>(100), std::vector<Key>(100)};
      SearchRows(table, queries.data(), 2, 50, found.first.data(), found.second.data());
      ASSERT_EQ(found, BestByHand(expected, queries, kDim, 50));
    }
  }
  SetThreads(0);
}

}  // namespace
}  // namespace mxrec
