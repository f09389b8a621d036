#pragma once

#include <fstream>
#include <iterator>

#include "engine/checkpoint/restore.h"
#include "engine/checkpoint/save.h"
#include "engine/tests/checked_store.h"

namespace mxrec::checkpoint {

// What a table holds, in plain maps.
struct Held {
  std::map<Key, std::vector<float>> records;
  std::map<Key, std::pair<int64_t, int64_t>> history;

  bool operator==(const Held& other) const {
    return records == other.records && history == other.history;
  }
};

// A live table with one slot, which counts its keys and evicts those that are 5 ticks old.
class LiveTable {
 public:
  static TableConfig Config(FileSystem* system = nullptr, int dim = 2) {
    TableConfig config;
    config.name = "items";
    config.layout = RecordLayout(dim);
    config.layout.AddSlot("slot", 0);
    config.cache_rows = 16;
    config.unlimited = true;
    config.eviction_threshold = 5;
    config.max_increments = 3;
    config.file_system = system;
    return config;
  }

  explicit LiveTable(const TableConfig& config)
      : table_(std::make_shared<Table>(config)), cache_(config.cache_rows * FloatsOf(config)) {
    table_->Reset();
  }

  Table* operator->() { return table_.get(); }

  // Gives these keys new records, here and in `expected`.
  void Train(const std::vector<Key>& keys, int64_t time, Held* expected) {
    const size_t n = keys.size(), dim = table_->config().dim();
    const std::vector<std::byte*> fields = {AsBytes(cache_.data()),
                                            AsBytes(cache_.data() + cache_.size() / 2)};
    std::vector<int32_t> rows(n), once(n, 1);
    std::vector<float> values(n * dim);
    const auto found = std::make_unique<bool[]>(n);
    table_->Observe(++step_, keys.data(), once.data(), n, time);
    table_->Fetch(step_, {fields, nullptr}, keys.data(), n, values.data(), rows.data(),
                  found.get());
    for (size_t i = 0; i < n; ++i) {
      std::vector<float>& record = expected->records[keys[i]] = std::vector<float>(2 * dim);
      for (size_t c = 0; c < 2 * dim; ++c) {
        AsFloats(fields[c / dim])[rows[i] * dim + c % dim] = record[c] =
            keys[i] + 0.5f * step_ + 0.25f * c;
      }
      expected->history[keys[i]] = {expected->history[keys[i]].first + 1, time};
    }
  }

  void Evict(int64_t clock, Held* expected) {
    table_->Evict();
    for (const auto& [key, entry] : Held(*expected).history) {
      if (clock - entry.second < 5) continue;
      expected->records.erase(key);
      expected->history.erase(key);
    }
  }

  std::string Write(const std::string& prefix) { return WriteShard(*table_, prefix); }

  // A whole save by one rank. An empty index stands in for TensorFlow's files.
  std::string Save(const std::string& prefix) {
    FileSystem* system = table_->config().file_system;
    const std::string manifest = CommitShards(prefix, Write(prefix), "steps 7\n", system);
    std::ofstream(prefix + ".index").flush();
    FinishSave(prefix, {manifest}, system);
    return manifest;
  }

  LiveTable& Restore(const std::string& prefix, const std::string& manifest) {
    StagedRestore(table_, prefix, manifest, Contents::kEverything).Install();
    return *this;
  }

  Held held() {
    Held held;
    Table::Locked locked(*table_);
    const TableConfig& config = table_->config();
    const size_t floats = locked.store_if_writable() ? FloatsOf(config) : config.dim();
    locked.rows().ScanRecords(
        Selection::kAll, [&](const Key* keys, const std::byte* records, size_t n) {
          const float* data = FloatsAt(records);
          for (size_t i = 0; i < n; ++i, data += floats) {
            EXPECT_TRUE(held.records.try_emplace(keys[i], data, data + floats).second);
          }
        });
    locked.rows().ScanHistory(Selection::kAll, [&](const KeyHistory* entries, size_t n) {
      for (; n-- > 0; ++entries) held.history[entries->key] = {entries->count, entries->stamp};
    });
    EXPECT_EQ(held.records.size(), locked.rows().size());
    return held;
  }

 private:
  std::shared_ptr<Table> table_;
  std::vector<float> cache_;
  BatchId step_ = 0;
};

inline TableConfig ReadOnly(TableConfig config) {
  config.read_only = true;
  config.layout = RecordLayout(config.dim());
  config.cache_rows = 1;
  config.eviction_threshold = kOff;
  return config;
}

inline Held RowsOf(Held held) {
  held.history.clear();
  for (auto& [key, record] : held.records) record.resize(record.size() / 2);
  return held;
}

inline std::string BytesOf(const std::string& path) {
  std::ifstream file(path, std::ios::binary);
  return {std::istreambuf_iterator<char>(file), {}};
}

inline void PutBytes(const std::string& path, const std::string& bytes) {
  std::ofstream(path, std::ios::binary) << bytes;
}

}  // namespace mxrec::checkpoint
