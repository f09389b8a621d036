#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <map>
#include <random>

#include "engine/base/error.h"
#include "engine/base/parallel.h"
#include "engine/math/dedup.h"
#include "engine/math/gradient_sort.h"
#include "engine/math/initializer.h"
#include "engine/math/magnitude.h"

namespace mxrec {
namespace {

std::vector<float> RandomFloats(size_t n, std::mt19937& random) {
  std::vector<float> values(n);
  for (float& value : values) value = static_cast<float>(random() % 2001) / 997 - 1;
  return values;
}

std::vector<int32_t> RandomIndices(size_t n, size_t end, std::mt19937& random) {
  std::vector<int32_t> indices(n);
  for (int32_t& index : indices) index = random() % (1 + random() % end);
  return indices;
}

TEST(DedupTest, NumbersKeysByFirstOccurrence) {
  std::mt19937_64 random(1);
  Dedup dedup;
  for (size_t n : {0, 1, 30000, 5, 257, 9000}) {
    std::vector<Key> keys(n);
    for (Key& key : keys) key = static_cast<Key>(random() % n << random() % 2 * 48) - 1;
    std::vector<int32_t> inverse_indices(n);
    dedup.Begin(n);
    dedup.Add(keys.data(), n / 3, inverse_indices.data());
    dedup.Add(keys.data() + n / 3, n - n / 3, inverse_indices.data() + n / 3);
    std::map<Key, int32_t> expected;
    for (size_t i = 0; i < n; ++i) {
      ASSERT_EQ(inverse_indices[i], expected.try_emplace(keys[i], expected.size()).first->second);
      ASSERT_EQ(dedup.keys()[inverse_indices[i]], keys[i]);
    }
    EXPECT_EQ(dedup.size(), expected.size());
  }
}

class ThreadsTest : public testing::TestWithParam<int> {
  void SetUp() override { SetThreads(GetParam()); }
  void TearDown() override { SetThreads(0); }
};

TEST_P(ThreadsTest, GradientsAreSummedInOrder) {
  constexpr size_t kDim = 21, kUnique = 3000, kKeys = 20000, kBags = 70;
  std::mt19937 random(2);
  std::vector<int32_t> rows(kUnique);
  for (size_t i = 0; i < kUnique; ++i)
    rows[i] = i % 7 == 3 ? kNoRow : static_cast<int32_t>(kUnique - i);
  const auto plain = RandomIndices(kKeys, kUnique, random),
             pooled = RandomIndices(kKeys, kUnique, random);
  const auto bags = RandomIndices(kKeys, kBags, random);
  const auto gradients = RandomFloats(kKeys * kDim, random), weights = RandomFloats(kKeys, random);
  const std::vector<LookupGradient> lookups = {
      {{kKeys, plain.data()}, gradients.data()},
      {{kKeys, pooled.data(), bags.data(), weights.data()}, gradients.data()}};

  std::map<int32_t, std::vector<float>> expected, got;
  for (const auto& [keys, gradient] : lookups) {
    for (size_t i = 0; i < kKeys; ++i) {
      if (rows[keys.inverse_indices[i]] == kNoRow) continue;
      auto& sum = expected.try_emplace(rows[keys.inverse_indices[i]], kDim).first->second;
      for (size_t c = 0; c < kDim; ++c) {
        sum[c] += keys.bags ? weights[i] * gradient[bags[i] * kDim + c] : gradient[i * kDim + c];
      }
    }
  }
  const GradientSum sum(rows.data(), kUnique, lookups);
  ASSERT_EQ(sum.size(), expected.size());
  std::vector<int32_t> summed_rows(sum.size());
  std::vector<float> sums(sum.size() * kDim, NAN);
  sum.Write(kDim, summed_rows.data(), sums.data());
  for (size_t i = 0; i < sum.size(); ++i) {
    got[summed_rows[i]].assign(sums.data() + i * kDim, sums.data() + (i + 1) * kDim);
  }
  EXPECT_EQ(got, expected);

  const GradientSort sort(rows.data(), kUnique, lookups);
  std::vector<int32_t> sorted_rows(sort.size());
  std::vector<float> sorted_sums(sort.size() * kDim, NAN);
  sort.Arrange(kDim, sorted_rows.data()).SumAll(sorted_sums.data());
  EXPECT_EQ(sorted_rows, summed_rows);
  EXPECT_EQ(sorted_sums, sums);
}

TEST_P(ThreadsTest, BagsArePooledInOrder) {
  constexpr size_t kDim = 18, kUnique = 500, kKeys = 30000, kBags = 9;
  std::mt19937 random(3);
  const auto values = RandomFloats(kUnique * kDim, random), weights = RandomFloats(kKeys, random);
  const auto inverse_indices = RandomIndices(kKeys, kUnique, random);
  auto bags = RandomIndices(kKeys, kBags - 1, random);
  for (int pass = 0; pass < 2; ++pass, std::sort(bags.begin(), bags.end())) {
    std::vector<float> expected(kBags * kDim), got(kBags * kDim, NAN);
    for (size_t i = 0; i < kKeys * kDim; ++i) {
      expected[bags[i / kDim] * kDim + i % kDim] +=
          weights[i / kDim] * values[inverse_indices[i / kDim] * kDim + i % kDim];
    }
    PoolRows({values.data(), kUnique, kDim},
             {kKeys, inverse_indices.data(), bags.data(), weights.data()}, kBags, got.data());
    EXPECT_EQ(got, expected);
  }
}

INSTANTIATE_TEST_SUITE_P(, ThreadsTest, testing::Values(1, 5));

TEST(IndicesTest, OutOfRangeIsAnError) {
  const int32_t indices[] = {0, 2, -1};
  CheckIndices(indices, 2, 3, "index");
  EXPECT_THROW(CheckIndices(indices, 2, 2, "index"), Error);
  EXPECT_THROW(CheckIndices(indices, 3, 3, "index"), Error);
}

std::vector<float> Sample(Distribution distribution) {
  TableConfig config;
  config.name = "t";
  config.layout = RecordLayout(23);
  config.initializer = {distribution, 0, 1, {}, 0};
  const Initializer initializer(config, 5);
  std::vector<float> values(2000 * config.dim());
  for (Key key = 0; key < 2000; ++key)
    Initializer::Filler(initializer).Add(key, AsBytes(&values[key * config.dim()]));
  return values;
}

TEST(InitializerTest, ARowHasTheSameBitsInAnyBatchAndAtAnyDim) {
  TableConfig narrow, wide;
  narrow.layout = RecordLayout(23);
  wide.layout = RecordLayout(1100);
  narrow.initializer = wide.initializer = {Distribution::kNormal, 1, 2, {}, 0};
  std::vector<float> batched(100 * narrow.dim()), alone(wide.dim());
  const Initializer of_narrow(narrow, 5), of_wide(wide, 5);
  {
    Initializer::Filler batch(of_narrow);
    for (Key key = 0; key < 100; ++key) batch.Add(key, AsBytes(&batched[key * narrow.dim()]));
  }
  for (Key key = 0; key < 100; ++key) {
    Initializer::Filler(of_wide).Add(key, AsBytes(alone.data()));
    for (int c = 0; c < narrow.dim(); ++c) ASSERT_EQ(batched[key * narrow.dim() + c], alone[c]);
    ASSERT_NE(alone[0], alone[512]);
  }
}

// One hash serves every distribution, so each value can be checked against the exact quantile.
TEST(InitializerTest, ValuesAreTheQuantilesOfUniformOnes) {
  std::vector<float> uniform = Sample(Distribution::kUniform);
  const auto normal = Sample(Distribution::kNormal), cut = Sample(Distribution::kTruncatedNormal);
  for (size_t i = 0; i < uniform.size(); ++i) {
    ASSERT_NEAR(std::erf(normal[i] / std::sqrt(2.0)), uniform[i], 1e-6);
    ASSERT_NEAR(std::erf(cut[i] / std::sqrt(2.0)) / std::erf(std::sqrt(2.0)), uniform[i], 1e-6);
  }
  std::sort(uniform.begin(), uniform.end());
  for (size_t i = 0; i < uniform.size(); ++i) {
    ASSERT_NEAR(uniform[i], 2.0 * i / uniform.size() - 1, 0.02);
  }
}

// A restored table goes on making the rows that it would have, on any CPU and in any release.
TEST(InitializerTest, RowsNeverChange) {
  uint64_t digest = 0;
  for (float value : Sample(Distribution::kNormal)) {
    digest = Mix64(digest + static_cast<uint64_t>(static_cast<int64_t>(value * 0x1p40f)));
  }
  EXPECT_EQ(digest, 15961232617218314249u);
}

TEST(UpdateTest, FindsWhatIsNotFinite) {
  std::vector<float> values(37, -3e38f);
  EXPECT_TRUE(AllFinite(values.data(), values.size()));
  for (float bad : {NAN, -INFINITY}) {
    values.back() = bad;
    EXPECT_FALSE(AllFinite(values.data(), values.size()));
  }
}

}  // namespace
}  // namespace mxrec
