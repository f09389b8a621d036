#include "engine/table/table.h"

#include <gtest/gtest.h>

#include <cmath>
#include <map>
#include <random>
#include <set>
#include <thread>

#include "engine/base/error.h"
#include "engine/base/parallel.h"
#include "engine/math/vector.h"
#include "engine/table/resource.h"

namespace mxrec {
namespace {

// A table with the cache that TensorFlow would hold.
class Driver {
 public:
  explicit Driver(const TableConfig& config)
      : table(config),
        memory_(config.layout.size(), std::vector<float>(config.cache_rows * config.dim())) {
    for (std::vector<float>& field : memory_) fields_.push_back(AsBytes(field.data()));
    table.Reset();
  }

  struct Fetched {
    std::vector<float> values;
    std::vector<int32_t> rows;
  };

  Fetched Fetch(const std::vector<Key>& keys) { return Fetch(++step, keys); }
  Fetched Fetch(BatchId id, const std::vector<Key>& keys) {
    Fetched out{std::vector<float>(keys.size() * table.config().dim()),
                std::vector<int32_t>(keys.size())};
    const auto found = std::make_unique<bool[]>(keys.size());
    table.Fetch(id, {fields_, nullptr}, keys.data(), keys.size(), out.values.data(),
                out.rows.data(), found.get());
    return out;
  }

  // Adagrad, with the same gradient in every column.
  void Update(BatchId id, int32_t row, float gradient) {
    const std::vector<float> gradients(table.config().dim(), gradient);
    const float rate = 0.5f;
    table.Update(id, OptimizerSpec::From(1, &rate, 1), fields_, &row, gradients.data(), 1);
  }

  int64_t Figure(const std::string& name) {
    const Stats stats = table.stats();
    return std::map<std::string, int64_t>(stats.begin(), stats.end()).at(name);
  }

  Table table;
  BatchId step = 0;

 private:
  std::vector<std::vector<float>> memory_;
  std::vector<std::byte*> fields_;
};

TableConfig Config(int dim, int64_t cache_rows, int64_t ddr_rows) {
  TableConfig config;
  config.name = "t";
  config.layout = RecordLayout(dim);
  config.initializer = {Distribution::kUniform, 0, 1, {}, 7};
  config.layout.AddSlot("sum", 0.25f);
  config.cache_rows = cache_rows;
  config.ddr_rows = ddr_rows;
  return config;
}

std::vector<Key> Range(Key begin, Key end) {
  std::vector<Key> keys;
  for (Key key = begin; key < end; ++key) keys.push_back(key);
  return keys;
}

// The same table as plain maps, beside the real one.
class Comparison {
 public:
  Comparison(const TableConfig& config, uint64_t seed)
      : config_(config), driver_(config), initializer_(config_, 7), random_(seed) {}

  void Act() {
    const int action = random_() % 16;
    if (action < 11) return Train();
    if (action < 13) return Read();
    if (action < 14) return Evict();
    if (action < 15) return ScanChanges();
    if (random_() % 4 != 0) return;
    driver_.table.Reset();
    records_.clear();
    history_.clear();
    saved_.clear();
    clock_ = 0;
  }

 private:
  std::vector<Key> SomeKeys() {
    const Key odd[] = {kNoKey, 0, INT64_MIN, INT64_MAX};
    std::set<Key> keys;
    for (int n = random_() % (config_.cache_rows + 3); n > 0; --n) {
      const uint64_t rank = random_() % (1 + random_() % 300);
      keys.insert(rank < 4 ? odd[rank] : static_cast<Key>(Mix64(rank)));
    }
    std::vector<Key> shuffled(keys.begin(), keys.end());
    std::shuffle(shuffled.begin(), shuffled.end(), random_);
    return shuffled;
  }

  void Train() {
    const std::vector<Key> keys = SomeKeys();
    const std::vector<int32_t> twice(keys.size(), 2);
    const int64_t time = clock_ + static_cast<int64_t>(random_() % 4) - 1;
    clock_ = std::max(clock_, time);
    const BatchId step = ++driver_.step;
    driver_.table.Observe(step, keys.data(), twice.data(), keys.size(), std::max<int64_t>(time, 0));
    size_t needed = 0, fresh = 0;
    std::vector<bool> has_row;
    for (Key key : keys) {
      if (key != kNoKey) history_[key] = {key, history_[key].count + 2, clock_};
      has_row.push_back(key != kNoKey &&
                        (records_.count(key) || history_[key].count >= config_.access_threshold));
      needed += has_row.back();
      fresh += has_row.back() && !records_.count(key);
    }
    if (static_cast<int64_t>(needed) > config_.cache_rows ||
        static_cast<int64_t>(records_.size() + fresh) > config_.capacity()) {
      EXPECT_THROW(driver_.Fetch(step, keys), Error);
      return;
    }
    const Driver::Fetched fetched = driver_.Fetch(step, keys);
    const size_t dim = config_.dim();
    for (size_t i = 0; i < keys.size(); ++i) {
      ASSERT_EQ(fetched.rows[i] != kNoRow, has_row[i]);
      if (!has_row[i]) continue;
      const auto [entry, is_new] = records_.try_emplace(keys[i], 2 * dim, 0.25f);
      float* record = entry->second.data();
      if (is_new) Initializer::Filler(initializer_).Add(keys[i], AsBytes(record));
      ASSERT_TRUE(std::equal(record, record + dim, &fetched.values[i * dim]));
      const float gradient = static_cast<float>(random_() % 9) - 4;
      driver_.Update(step, fetched.rows[i], gradient);
      for (size_t c = 0; c < dim; ++c) {
        record[dim + c] += gradient * gradient;
        record[c] -= 0.5f * gradient / std::sqrt(record[dim + c]);
      }
    }
    ASSERT_EQ(driver_.Figure("keys"), static_cast<int64_t>(records_.size()));
    ASSERT_EQ(driver_.Figure("keys"), driver_.Figure("cache_keys") + driver_.Figure("ddr_keys"));
  }

  void Read() {
    for (Key key : SomeKeys()) {
      std::vector<float> row(config_.dim(), 9), expected(config_.dim());
      bool found;
      driver_.table.Read(&key, 1, row.data(), &found);
      ASSERT_EQ(found, records_.count(key) != 0);
      if (found) std::copy_n(records_[key].begin(), config_.dim(), expected.begin());
      ASSERT_EQ(row, expected);
    }
  }

  void Evict() {
    const size_t before = records_.size();
    for (auto entry = history_.begin(); entry != history_.end();) {
      const bool is_old = config_.eviction_threshold != kOff &&
                          clock_ - entry->second.stamp >= config_.eviction_threshold;
      if (is_old) records_.erase(entry->first);
      entry = is_old ? history_.erase(entry) : std::next(entry);
    }
    ASSERT_EQ(driver_.table.Evict(), before - records_.size());
  }

  // What was saved, less the removed keys, plus the changed records, is the whole table.
  void ScanChanges() {
    Table::Locked locked(driver_.table);
    for (Key key : locked.store().removed_keys()) saved_.erase(key);
    const size_t floats = 2 * config_.dim();
    locked.rows().ScanRecords(
        Selection::kChanged, [&](const Key* keys, const std::byte* records, size_t n) {
          const auto* data = reinterpret_cast<const float*>(records);
          for (size_t i = 0; i < n; ++i)
            saved_[keys[i]].assign(data + i * floats, data + (i + 1) * floats);
        });
    locked.MarkSaved();
    ASSERT_EQ(saved_, records_);
  }

  const TableConfig config_;
  Driver driver_;
  Initializer initializer_;
  std::mt19937_64 random_;
  std::map<Key, std::vector<float>> records_, saved_;
  std::map<Key, KeyHistory> history_;
  int64_t clock_ = 0;
};

TEST(TableTest, RandomOperationsMatchAPlainMap) {
  for (uint64_t seed = 0; seed < 40; ++seed) {
    SCOPED_TRACE(seed);
    std::mt19937_64 random(seed);
    TableConfig config = Config(1 + random() % 21, 1 + random() % 60, random() % 3 * 110);
    config.unlimited = random() % 4 == 0;
    config.access_threshold = random() % 2 ? kOff : 1 + random() % 6;
    config.eviction_threshold = random() % 3 == 0 ? kOff : random() % 12;
    config.max_increments = 1;
    Comparison comparison(config, seed);
    for (int i = 0; i < 200; ++i) ASSERT_NO_FATAL_FAILURE(comparison.Act());
  }
}

TEST(TableTest, AScanDoesNotFlushFrequentKeys) {
  Driver driver(Config(1, 100, 100000));
  for (int i = 0; i < 3; ++i) driver.Fetch(Range(0, 50));
  for (Key start = 100; start < 20000; start += 20) driver.Fetch(Range(start, start + 20));
  driver.Fetch(Range(0, 50));
  EXPECT_EQ(driver.Figure("ddr_hits"), 0);
}

TEST(TableTest, NewFrequentKeysReplaceOldOnes) {
  Driver driver(Config(1, 100, 1000));
  for (int i = 0; i < 60; ++i) driver.Fetch(Range(i % 5 * 20, i % 5 * 20 + 20));
  for (int i = 0; i < 60; ++i) driver.Fetch(Range(500 + i % 3 * 20, 520 + i % 3 * 20));
  const int64_t misses = driver.Figure("ddr_hits");
  driver.Fetch(Range(500, 560));
  EXPECT_EQ(driver.Figure("ddr_hits"), misses);
}

TEST(TableTest, RowsStayPinnedWhenTheEpochWraps) {
  Driver driver(Config(1, 2, 10));
  for (Key i = 0; i < 9000; ++i) {
    const int32_t first = driver.Fetch({i % 5}).rows[0];
    ASSERT_NE(driver.Fetch(driver.step, {5 + i % 3}).rows[0], first);
  }
}

TEST(TableTest, AStepThatAnotherHasOvertakenIsRefused) {
  Driver driver(Config(2, 1, 10));
  driver.Fetch(1, {10});
  driver.Fetch(2, {20});
  EXPECT_THROW(driver.Update(1, 0, 1), Error);
  EXPECT_THROW(driver.Fetch(1, {10}), Error);
  std::shared_ptr<void> lease = driver.table.LeaseRows(2);
  EXPECT_THROW(driver.Fetch(3, {10}), Error);
  lease.reset();
  driver.Fetch(3, {10});
}

TEST(BatchTest, ItsRowsStayPinnedUntilTheNextBegins) {
  Driver driver(Config(1, 2, 10));
  const BatchId first = NewBatchId(), second = NewBatchId();
  const int32_t row = driver.Fetch(first, {10}).rows[0];
  driver.Fetch(first, {11});
  EXPECT_THROW(driver.Fetch(first, {12}), Error);
  driver.Update(first, row, 1);
  EXPECT_THROW(driver.Update(second, row, 1), Error);  // It has an id, and has not begun.
  driver.Fetch(second, {12, 13});
  EXPECT_EQ(driver.Figure("steps"), 2);
}

TEST(BatchTest, AccumulatedGradientsPassItsPinsToTheNext) {
  Driver driver(Config(1, 2, 10));
  const float gradient = 1;
  const int32_t row = driver.Fetch(1, {10}).rows[0];
  driver.table.Accumulate(1, &row, &gradient, 1, 0, 2);
  EXPECT_THROW(driver.Fetch(2, {11, 12}), Error);
  EXPECT_EQ(driver.table.Accumulate(2, &row, &gradient, 1, 1, 2).sums(), std::vector<float>{2});
  driver.Fetch(3, {11, 12});
}

TEST(BatchTest, AnEvictionOrAResetEndsIt) {
  Driver driver(Config(1, 2, 10));
  driver.Fetch(1, {10});
  driver.table.Evict();
  EXPECT_THROW(driver.Update(1, 0, 1), Error);
  driver.Fetch(2, {10});
  driver.table.Reset();
  EXPECT_THROW(driver.Fetch(2, {10}), Error);
}

std::string TextWith(int cache_rows, int revision = 0) {
  return "version=2\nid=5\nrevision=" + std::to_string(revision) +
         "\ncache_rows=" + std::to_string(cache_rows);
}

int64_t RowsOpenedFrom(const std::string& text) {
  return TableOf(TableResource::OpenStored(text)->number())->config().cache_rows;
}

TEST(TableResourceTest, AStoredConfigGivesWayToTheOwnersUnlessItWasOpened) {
  auto resource = TableResource::Create(TextWith(1));
  resource->Configure(TextWith(2));
  EXPECT_EQ(RowsOpenedFrom(TextWith(1)), 2);
  EXPECT_EQ(RowsOpenedFrom(TextWith(2)), 2);
  resource->Configure(TextWith(3, 1));
  EXPECT_EQ(RowsOpenedFrom(TextWith(2)), 2);
  EXPECT_THROW(RowsOpenedFrom(TextWith(1)), Error);
  resource.reset();
  EXPECT_EQ(TableResource::Find(5), nullptr);
  EXPECT_EQ(RowsOpenedFrom(TextWith(1)), 1);
}

TEST(TableResourceTest, ATableLivesAsLongAsItsHandleOrWhileItIsKept) {
  const auto resource = TableResource::Create(TextWith(1));
  auto plain = resource->Open();
  resource->KeepTables();
  auto kept = resource->Open();
  const int64_t plain_number = plain->number(), kept_number = kept->number();
  EXPECT_EQ(resource->latest(), TableOf(kept_number));
  plain->MarkUsed();
  EXPECT_EQ(resource->latest(), TableOf(plain_number));
  resource->DropKept(0);
  plain.reset();
  kept.reset();
  EXPECT_EQ(resource->latest(), nullptr);
  EXPECT_THROW(TableOf(plain_number), Error);
  EXPECT_NO_THROW(TableOf(kept_number));
  resource->DropKept(0);
  EXPECT_THROW(TableOf(kept_number), Error);
}

TEST(RecordLayoutTest, FieldsFollowEachOtherAndSlotsHaveTheirInitialValues) {
  const RecordLayout layout = ParseConfig("version=2\nslot=m 0.5\nslot=v 2\ndim=3").layout;
  ASSERT_EQ(layout.size(), 3u);
  EXPECT_EQ(layout[2].name, "v");
  EXPECT_EQ(layout[2].offset, 24u);
  EXPECT_EQ(layout.BytesOf({0, 2}), 24u);
  const float expected[] = {0, 0, 0, 0.5, 0.5, 0.5, 2, 2, 2};
  ASSERT_EQ(layout.record_bytes(), sizeof(expected));
  EXPECT_EQ(std::memcmp(layout.initial_record(), expected, sizeof(expected)), 0);
}

TEST(RecordLayoutTest, BytesOfAnyLengthAreCopiedAndSwappedAndNoMore) {
  const auto filled = [](size_t n, int first, int rest) {
    std::vector<std::byte> bytes(160, std::byte(rest));
    for (size_t i = 0; i < n; ++i) bytes[i] = std::byte(first + i);
    return bytes;
  };
  for (size_t n = 0; n < 160; ++n) {
    auto first = filled(n, 1, 200), second = filled(n, 2, 201), third = filled(0, 0, 202);
    SwapRows(first.data(), second.data(), n);
    CopyRow(third.data(), first.data(), n);
    ASSERT_EQ(first, filled(n, 2, 200));
    ASSERT_EQ(second, filled(n, 1, 201));
    ASSERT_EQ(third, filled(n, 2, 202));
  }
}

TEST(TableTest, ThreadsAndReadersChangeNoBit) {
  std::vector<std::vector<float>> results;
  for (int threads : {1, 4}) {
    SetThreads(threads);
    Driver driver(Config(8, 12000, 100000));
    std::thread reader([&] {
      float row[8];
      bool found;
      for (Key key = 0; key < 2000; ++key) driver.table.Read(&key, 1, row, &found);
    });
    for (Key start : {0, 9000, 18000, 3000})
      results.push_back(driver.Fetch(Range(start, start + 11000)).values);
    reader.join();
  }
  SetThreads(0);
  EXPECT_TRUE(std::equal(results.begin(), results.begin() + 4, results.begin() + 4));
}

TEST(ConfigTest, DamagedTextIsRefusedOrValid) {
  const std::string text =
      "version=1\nname=a%20b\ndim=2\nconstant=1\nconstant=2\nslot=s 0.5\ncache_rows=3\nranks=2";
  EXPECT_EQ(ParseConfig(text).name, "a b");
  std::mt19937 random(1);
  int refused = 0;
  for (int i = 0; i < 2000; ++i) {
    std::string damaged = text.substr(0, text.size() - random() % 8);
    damaged[random() % damaged.size()] = "0-9%=\n ex"[random() % 10];
    try {
      const TableConfig config = ParseConfig(damaged);
      ASSERT_TRUE(config.dim() >= 1 && config.cache_rows >= 1 && config.rank < config.ranks);
    } catch (const Error&) {
      ++refused;
    }
  }
  EXPECT_GT(refused, 1000);
}

}  // namespace
}  // namespace mxrec
