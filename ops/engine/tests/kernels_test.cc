// Each instruction set's kernels against plain loops, bit for bit. Under qemu that checks NEON's.

#include <gtest/gtest.h>

#include <cmath>
#include <cstring>
#include <numeric>
#include <random>

#include "engine/base/crc32c.h"
#include "engine/math/gradient_sort.h"
#include "engine/math/instruction_sets.h"
#include "engine/math/optimizers.h"
#include "engine/table/fetched_rows.h"
#include "engine/table/table.h"

namespace mxrec {
namespace {

constexpr DType kNarrowDTypes[] = {DType::kBfloat16, DType::kFloat16};
constexpr DType kAllDTypes[] = {DType::kFloat32, DType::kBfloat16, DType::kFloat16};

// From the definition, for a finite value of either dtype. The next pattern after them gives 2^max.
double ValueOfPattern(DType dtype, uint32_t half) {
  const int places = dtype == DType::kBfloat16 ? 7 : 10, bias = places == 7 ? 127 : 15;
  const int exponent = (half & 0x7fff) >> places, fraction = half & ((1 << places) - 1);
  const double size =
      std::ldexp(fraction + (exponent != 0) * (1 << places), std::max(exponent, 1) - bias - places);
  return half & 0x8000 ? -size : size;
}

uint32_t InfinityOf(DType dtype) { return dtype == DType::kBfloat16 ? 0x7f80 : 0x7c00; }

template <typename T>
std::byte* BytesIn(std::vector<T>& values) {
  return reinterpret_cast<std::byte*>(values.data());
}

// The same on every machine, which the library's distributions are not.
std::vector<float> Draws(size_t n, std::mt19937& random) {
  std::vector<float> values(n);
  for (float& value : values) value = static_cast<float>(random() % 200001) / 99991 - 1;
  return values;
}

class KernelsTest : public testing::TestWithParam<InstructionSet> {
  void SetUp() override { ChosenInstructionSet() = GetParam(); }
  void TearDown() override { ChosenInstructionSet() = SupportedInstructionSets().back(); }
};

TEST_P(KernelsTest, EveryPatternWidensExactlyAndNarrowsToTheNearestEven) {
  for (const DType dtype : kNarrowDTypes) {
    std::vector<uint16_t> halves(1 << 16), back(halves.size());
    std::iota(halves.begin(), halves.end(), 0);
    std::vector<float> values(halves.size()), ties(values), below(values), above(values);
    Widen(dtype, BytesIn(halves), 1, halves.size(), values.data());
    for (const uint32_t half : halves) {
      const uint32_t size = half & 0x7fff;
      ASSERT_EQ(std::isnan(values[half]), size > InfinityOf(dtype));
      ASSERT_EQ(std::isinf(values[half]), size == InfinityOf(dtype));
      ties[half] = below[half] = above[half] = values[half];
      if (size >= InfinityOf(dtype)) continue;
      ASSERT_EQ(values[half], ValueOfPattern(dtype, half));
      ties[half] = (ValueOfPattern(dtype, half) + ValueOfPattern(dtype, half + 1)) / 2;
      below[half] = std::nextafter(ties[half], 0.0f);
      above[half] = std::nextafter(ties[half], std::copysign(INFINITY, ties[half]));
    }
    for (const std::vector<float>* given : {&values, &below, &ties, &above}) {
      Narrow(dtype, given->data(), 1, given->size(), BytesIn(back));
      for (const uint32_t half : halves) {
        const bool goes_up = given == &above || (given == &ties && half % 2 == 1);
        if ((half & 0x7fff) > InfinityOf(dtype)) {
          ASSERT_GT(back[half] & 0x7fffu, InfinityOf(dtype));
        } else {
          ASSERT_EQ(back[half], half + (goes_up && (half & 0x7fff) < InfinityOf(dtype)));
        }
      }
    }
    EXPECT_EQ(FirstOverflow(dtype, below.data(), below.size()), nullptr);
    EXPECT_EQ(FirstOverflow(dtype, ties.data(), ties.size()), &ties[InfinityOf(dtype) - 1]);
  }
}

TEST_P(KernelsTest, RoundingGoesUpAsOftenAsTheFractionSays) {
  constexpr size_t kDim = 23, kSteps = 400;
  for (const DType dtype : kNarrowDTypes) {
    // Zero, a tiny value, two ordinary ones, and the largest.
    for (const uint32_t half : {0u, 0x8003u, 0x2345u, 0xb3ffu, InfinityOf(dtype) - 1}) {
      const double low = ValueOfPattern(dtype, half), high = ValueOfPattern(dtype, half + 1);
      for (const double fraction : {0.0, 1.0 / 64, 0.75}) {
        const std::vector<float> values(kDim, low + fraction * (high - low));
        std::vector<uint16_t> row(kDim + 1);
        double ups = 0;
        for (size_t step = 0; step < kSteps; ++step) {
          RowCodec::Of(dtype).round(values.data(), kDim, RowNoise(1, 2, step), BytesIn(row));
          for (size_t c = 0; c < kDim; ++c) ASSERT_LE(row[c] - half, 1u);
          ups += std::count(row.begin(), row.end() - 1, half + 1);
          ASSERT_EQ(row.back(), 0);
        }
        EXPECT_NEAR(ups / (kDim * kSteps), fraction,
                    4 * std::sqrt(fraction * (1 - fraction) / (kDim * kSteps)));
      }
    }
    std::vector<uint32_t> strange(kDim, 0x7fffffff);
    std::vector<uint16_t> row(kDim + 1);
    strange[1] = 0x7f800001, strange[2] = 0xff800000;
    RowCodec::Of(dtype).round(AsFloats(BytesIn(strange)), kDim, 7, BytesIn(row));
    EXPECT_GT(row[0] & 0x7fffu, InfinityOf(dtype));
    EXPECT_GT(row[1] & 0x7fffu, InfinityOf(dtype));
    EXPECT_EQ(row[2], 0x8000 | InfinityOf(dtype));
  }
}

TEST_P(KernelsTest, RowsAreGatheredAndPooledThroughAnOrder) {
  constexpr size_t kRows = 9, kKeys = 60, kBags = 12;
  const std::vector<int32_t> order = {8, kNoRow, 0, 3, 5};
  std::mt19937 random(4);
  for (const DType dtype : kAllDTypes) {
    for (const size_t dim : {1, 7, 16, 255}) {
      std::vector<float> rows = Draws(kRows * dim, random), stored(kRows * RowWords(dtype, dim));
      Narrow(dtype, rows.data(), kRows, dim, BytesIn(stored));
      Widen(dtype, BytesIn(stored), kRows, dim, rows.data());
      const std::vector<float> weights = Draws(kKeys, random);
      std::vector<int32_t> indices(kKeys), bags(kKeys);
      std::vector<float> each(kKeys * dim), sums(kBags * dim);
      for (size_t i = 0; i < kKeys; ++i) {
        const int32_t row = order[indices[i] = random() % order.size()];
        bags[i] = 1 + i / 13 * 2;
        for (size_t c = 0; c < dim; ++c) {
          each[i * dim + c] = row == kNoRow ? 0 : rows[row * dim + c];
          sums[bags[i] * dim + c] += weights[i] * each[i * dim + c];
        }
      }
      const Matrix from{stored.data(), order.size(), dim, dtype, order.data()};
      std::vector<float> gathered(each.size(), NAN), pooled(sums.size(), NAN);
      GatherRows(from, indices.data(), kKeys, gathered.data());
      PoolRows(from, {kKeys, indices.data(), bags.data(), weights.data()}, kBags, pooled.data());
      EXPECT_EQ(gathered, each);
      EXPECT_EQ(pooled, sums);
    }
  }
}

TEST_P(KernelsTest, AResultThatIsStreamedHasTheSameRows) {
  constexpr size_t kDim = 2048, kKeys = 3072;
  std::mt19937 random(6);
  const std::vector<float> rows = Draws(3 * kDim, random);
  std::vector<int32_t> indices(kKeys);
  for (int32_t& index : indices) index = random() % 3;
  const Pages out(kKeys * kDim * sizeof(float));
  GatherRows({rows.data(), 3, kDim}, indices.data(), kKeys, out.as<float>());
  for (size_t i = 0; i < kKeys; ++i) {
    ASSERT_EQ(std::memcmp(out.as<float>() + i * kDim, &rows[indices[i] * kDim], 4 * kDim), 0);
  }
}

// The Python tests compare the formulas with NumPy. The checksum keeps their bits the same on
// every CPU, and from one release to the next.
TEST_P(KernelsTest, UpdatesHaveTheSameBitsEverywhereAndWhenTheySumToo) {
  constexpr size_t kRows = 40, kKeys = 150;
  const std::vector<float> parameters[] = {{0.1f, 0.01f},
                                           {0.1f, 0.001f},
                                           {0.1f, 0.9f, 0.99f, 1e-8f},
                                           {0.1f, -0.5f, 0.01f, 0.02f, 0.03f},
                                           {0.1f, 1e-8f, 0.001f},
                                           {0.1f, 0.9f, 0.99f, 1e-8f}};
  std::mt19937 random(5);
  std::vector<int32_t> rows(kRows), indices(kKeys), summed_rows(kRows);
  std::vector<Key> keys(kRows);
  std::iota(rows.rbegin(), rows.rend(), 0);
  std::iota(keys.begin(), keys.end(), 1000);
  for (int32_t& index : indices) index = random() % kRows;
  uint32_t checksum = 0;
  for (int algorithm = 0; algorithm < 6; ++algorithm) {
    const auto spec =
        OptimizerSpec::From(algorithm, parameters[algorithm].data(), parameters[algorithm].size());
    for (const DType dtype : kAllDTypes) {
      for (const size_t dim : {3, 55}) {
        const std::vector<float> gradients = Draws(kKeys * dim, random);
        std::vector<std::vector<float>> plain{std::vector<float>(kRows * RowWords(dtype, dim))};
        Narrow(dtype, Draws(kRows * dim, random).data(), kRows, dim, BytesIn(plain[0]));
        for (size_t f = 1; f <= spec.slots(); ++f) {
          plain.emplace_back(kRows * (spec.IsRowWise(f) ? 1 : dim), 0.1f);
        }
        std::vector<std::vector<float>> fused = plain;
        const auto fields_of = [](std::vector<std::vector<float>>& all) {
          std::vector<std::byte*> fields;
          for (std::vector<float>& field : all) fields.push_back(BytesIn(field));
          return fields;
        };
        const std::vector<LookupGradient> lookups = {{{kKeys, indices.data()}, gradients.data()}};
        const GradientSum sum(rows.data(), kRows, lookups);
        const Rounding rounding{dtype, 3, 4, keys.data()};
        std::vector<float> sums(sum.size() * dim);
        sum.Write(dim, summed_rows.data(), sums.data());
        ApplyUpdate(spec, fields_of(plain), dim, rounding, summed_rows.data(), sums.data(),
                    sum.size());
        ApplyUpdate(spec, fields_of(fused), rounding, summed_rows.data(),
                    GradientSort(rows.data(), kRows, lookups).Arrange(dim, summed_rows.data()));
        EXPECT_EQ(fused, plain);
        for (const auto& field : plain) checksum = Crc32c(field.data(), 4 * field.size(), checksum);
      }
    }
  }
  EXPECT_EQ(checksum, 754262058u);
}

INSTANTIATE_TEST_SUITE_P(, KernelsTest, testing::ValuesIn(SupportedInstructionSets()));

TEST(FetchedRowsTest, StayAsTheyWereWhateverTheTableDoesNext) {
  TableConfig config;
  config.cache_rows = 2, config.ddr_rows = 9;
  config.initializer.center = 1;
  Table table(config);
  table.Reset();
  std::vector<float> cache(2);
  const auto fetch = [&](BatchId batch, Key key, int32_t* rows) {
    const Key keys[] = {key, kNoKey, key + 1};
    bool found[3];
    return table.FetchInPlace(batch, {{BytesIn(cache)}, nullptr}, keys, 3, rows, found);
  };
  const auto values_of = [](const FetchedRows& fetched) {
    const int32_t indices[] = {0, 1, 2};
    std::vector<float> values(3);
    fetched.Read([&](Matrix rows) { GatherRows(rows, indices, 3, values.data()); });
    return values;
  };
  int32_t rows[3];
  const float rate_and_decay[] = {1, 0}, gradient = 5;
  const auto first = fetch(1, 10, rows);
  table.Update(1, OptimizerSpec::From(0, rate_and_decay, 2), {BytesIn(cache)}, rows, &gradient, 1);
  const auto second = fetch(2, 10, rows), third = fetch(3, 20, rows);
  table.Reset();
  cache.assign(2, NAN);
  EXPECT_EQ(values_of(*first), (std::vector<float>{1, 0, 1}));
  EXPECT_EQ(values_of(*second), (std::vector<float>{-4, 0, 1}));
  EXPECT_EQ(values_of(*third), (std::vector<float>{1, 0, 1}));
}

}  // namespace
}  // namespace mxrec
