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
  static TableOptions Options(FileSystem* system = nullptr, int dim = 2) {
    TableOptions options;
    options.name = "items";
    options.dim = dim;
    options.slots = {{"slot", 0}};
    options.cache_rows = 16;
    options.unlimited = true;
    options.eviction_threshold = 5;
    options.max_increments = 3;
    options.file_system = system;
    return options;
  }

  explicit LiveTable(const TableOptions& options)
      : table_(std::make_shared<Table>(options)),
        cache_(options.cache_rows * options.record_floats()) {
    table_->Reset();
  }

  Table* operator->() { return table_.get(); }

  // Gives these keys new records, here and in `expected`.
  void Train(const std::vector<Key>& keys, int64_t time, Held* expected) {
    const size_t n = keys.size(), dim = table_->options().dim;
    const std::vector<float*> planes = {cache_.data(), cache_.data() + cache_.size() / 2};
    std::vector<int32_t> rows(n), once(n, 1);
    std::vector<float> values(n * dim);
    const auto found = std::make_unique<bool[]>(n);
    table_->Observe(++step_, keys.data(), once.data(), n, time);
    table_->Fetch(step_, {planes, nullptr}, keys.data(), n, values.data(), rows.data(),
                  found.get());
    for (size_t i = 0; i < n; ++i) {
      std::vector<float>& record = expected->records[keys[i]] = std::vector<float>(2 * dim);
      for (size_t c = 0; c < 2 * dim; ++c) {
        planes[c / dim][rows[i] * dim + c % dim] = record[c] = keys[i] + 0.5f * step_ + 0.25f * c;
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
    FileSystem* system = table_->options().file_system;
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
    const TableOptions& options = table_->options();
    const size_t floats = locked.store_if_writable() ? options.record_floats() : options.dim;
    locked.rows().ScanRecords(Selection::kAll, [&](const Key* keys, const float* data, size_t n) {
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

inline TableOptions ReadOnly(TableOptions options) {
  options.read_only = true;
  options.slots.clear();
  options.cache_rows = 1;
  options.eviction_threshold = kOff;
  return options;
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
