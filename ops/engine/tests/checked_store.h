#pragma once

#include <gtest/gtest.h>
#include <unistd.h>

#include <map>
#include <numeric>
#include <random>

#include "engine/base/error.h"
#include "engine/table/row_store.h"
#include "engine/tests/faulty_file_system.h"

namespace mxrec {

inline int64_t StatOf(const RowStore& store, const std::string& name) {
  const Stats stats = store.stats();
  return std::map<std::string, int64_t>(stats.begin(), stats.end()).at(name);
}

inline size_t FloatsOf(const TableConfig& config) {
  return config.layout.record_bytes() / sizeof(float);
}
inline const float* FloatsAt(const std::byte* bytes) {
  return reinterpret_cast<const float*>(bytes);
}

// A RowStore with an SSD tier, beside a plain map of what it should hold. It takes a record
// for words of no meaning, as a tier must.
class CheckedStore {
 public:
  static TableConfig Config(int dim, int64_t cache_rows, int64_t ddr_rows,
                            std::vector<std::string> directories, FileSystem* system = nullptr) {
    TableConfig config;
    config.name = "items";
    config.layout = RecordLayout(dim);
    config.layout.AddSlot("slot", 0);
    config.cache_rows = cache_rows;
    config.ddr_rows = ddr_rows;
    config.ssd_rows = 1 << 24;
    config.ssd_directories = std::move(directories);
    config.file_system = system;
    return config;
  }

  explicit CheckedStore(TableConfig config)
      : config_(std::move(config)),
        cache_(config_.cache_rows * FloatsOf(config_)),
        store_(config_, 0) {
    CacheBuffers buffers;
    for (size_t f = 0; f < config_.layout.size(); ++f) {
      buffers.fields.push_back(AsBytes(cache_.data()) +
                               config_.cache_rows * config_.layout[f].offset);
    }
    store_.Bind(std::move(buffers));
  }

  RowStore* operator->() { return &store_; }
  size_t size() const { return expected_.size(); }

  int64_t Stat(const std::string& name) const { return StatOf(store_, name); }

  // A training step: checks each key's record in the cache, and then changes it.
  void Step(const std::vector<Key>& keys, int64_t time = kNoTime) {
    std::vector<int32_t> rows(keys.size()), once(keys.size(), 1);
    store_.UnpinAll();
    store_.Observe(keys.data(), once.data(), keys.size(), time);
    store_.Swap(store_.Plan(keys.data(), keys.size(), rows.data()));
    for (size_t i = 0; i < keys.size(); ++i) {
      Entry& entry = expected_[keys[i]];
      const Entry old = std::exchange(entry, {++versions_, time});
      for (size_t f = 0, c = 0; f < config_.layout.size(); ++f) {
        const size_t words = config_.layout[f].bytes() / sizeof(float);
        float* const cached = AsFloats(store_.buffers().fields[f]) + rows[i] * words;
        for (size_t word = 0; word < words; ++word, ++c) {
          if (cached[word] != old.Value(c)) FAIL() << "key " << keys[i] << ", column " << c;
          cached[word] = entry.Value(c);
        }
      }
    }
  }

  void Load(const std::vector<Key>& keys) {
    for (Key key : keys) {
      const Entry entry{++versions_, kNoTime};
      std::vector<float> record(FloatsOf(config_));
      for (size_t c = 0; c < record.size(); ++c) record[c] = entry.Value(c);
      if (store_.Load(&key, AsBytes(record.data()), 1) == 1) expected_[key] = entry;
    }
  }

  void EvictUpTo(int64_t time) {
    size_t evicted = 0;
    for (auto entry = expected_.begin(); entry != expected_.end();) {
      const bool old = entry->second.time <= time;
      evicted += old;
      entry = old ? expected_.erase(entry) : std::next(entry);
    }
    EXPECT_EQ(store_.Evict(), evicted);
  }

  void CheckRead(const std::vector<Key>& keys) {
    const size_t words = config_.layout.weights().bytes() / sizeof(float);
    std::vector<float> values(keys.size() * words);
    const auto found = std::make_unique<bool[]>(keys.size());
    store_.Read(keys.data(), keys.size(), AsBytes(values.data()), found.get());
    for (size_t i = 0; i < keys.size(); ++i) {
      const auto entry = expected_.find(keys[i]);
      ASSERT_EQ(found[i], entry != expected_.end()) << "key " << keys[i];
      ASSERT_TRUE((found[i] ? entry->second : Entry()).Matches(&values[i * words], words))
          << keys[i];
    }
  }

  void CheckScan() {
    std::map<Key, Entry> unseen = expected_;
    const size_t floats = FloatsOf(config_);
    store_.ScanRecords(Selection::kAll, [&](const Key* keys, const std::byte* records, size_t n) {
      for (size_t i = 0; i < n; ++i) {
        const auto entry = unseen.extract(keys[i]);
        ASSERT_TRUE(entry && entry.mapped().Matches(FloatsAt(records) + i * floats, floats))
            << keys[i];
      }
    });
    EXPECT_EQ(unseen.size(), 0u);
    EXPECT_EQ(Stat("cache_keys") + Stat("ddr_keys") + Stat("ssd_keys"), int64_t(size()));
  }

 private:
  struct Entry {
    int version = 0;  // 0 for a new row, which is all zeros.
    int64_t time = kNoTime;

    float Value(size_t column) const { return version == 0 ? 0 : version + 0.25f * column; }
    bool Matches(const float* values, size_t n) const {
      for (size_t c = 0; c < n; ++c) {
        if (values[c] != Value(c)) return false;
      }
      return true;
    }
  };

  TableConfig config_;
  std::vector<float> cache_;
  RowStore store_;
  std::map<Key, Entry> expected_;
  int versions_ = 0;
};

inline std::vector<Key> KeyRange(Key first, size_t n) {
  std::vector<Key> keys(n);
  std::iota(keys.begin(), keys.end(), first);
  return keys;
}

// Up to `n` distinct keys below `end`.
inline std::vector<Key> SomeKeys(std::mt19937& random, size_t n, Key end) {
  std::vector<Key> keys(n);
  for (Key& key : keys) key = random() % end;
  std::sort(keys.begin(), keys.end());
  keys.erase(std::unique(keys.begin(), keys.end()), keys.end());
  return keys;
}

template <typename Action>
std::optional<Error> ErrorOf(Action action) {
  try {
    action();
  } catch (const Error& error) {
    return error;
  }
  return std::nullopt;
}

inline bool Mentions(const std::optional<Error>& error, const std::string& text) {
  return error && std::string(error->what()).find(text) != std::string::npos;
}

// In memory where that is possible, for tests that make thousands of files.
inline std::string FastTemporaryRoot() {
  return access("/dev/shm", W_OK) == 0 ? "/dev/shm" : std::filesystem::temp_directory_path();
}

}  // namespace mxrec
