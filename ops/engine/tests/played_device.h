#pragma once

#include <gtest/gtest.h>

#include "engine/device/device_cache.h"
#include "engine/device/padding.h"
#include "engine/staged/planner.h"
#include "engine/tests/saved_table.h"

namespace mxrec::staged {

// One member's part of a batch.
struct Group {
  std::vector<Key> keys;
  std::vector<int32_t> counts;
  int64_t time = kNoTime;
};

inline std::map<std::string, int64_t> StatsOf(Table& table) {
  const Stats stats = table.stats();
  return {stats.begin(), stats.end()};
}

// What a save would write, and with kChanged what an incremental one would.
inline checkpoint::Held HeldBy(Table& table, Selection selection = Selection::kAll) {
  checkpoint::Held held;
  Table::Locked locked(table, Access::kKeepsRows);
  const size_t floats = FloatsOf(table.config());
  locked.rows().ScanRecords(selection, [&](const Key* keys, const std::byte* records, size_t n) {
    for (const float* data = FloatsAt(records); n-- > 0; data += floats) {
      EXPECT_TRUE(held.records.try_emplace(*keys++, data, data + floats).second);
    }
  });
  locked.rows().ScanHistory(selection, [&](const KeyHistory* entries, size_t n) {
    for (; n-- > 0; ++entries) held.history[entries->key] = {entries->count, entries->stamp};
  });
  return held;
}

// An update whose result depends on all the updates before it.
inline void Train(float* record, size_t floats, float rate) {
  for (size_t c = 0; c < floats; ++c) record[c] = 0.75f * record[c] + rate * (1 + c);
}

// The device's side of a planner's channels, and its caches, with whole records in their rows.
class PlayedDevice {
 public:
  using Item = channels::Item;
  using Message = channels::Message;
  static constexpr channels::Timeout kPatient{60'000};

  struct Lookup {
    std::vector<int32_t> rows, update_rows, found, in_rows, out_rows;
  };

  PlayedDevice(PlannerSpec spec, std::vector<std::shared_ptr<Table>> tables,
               Exchanges* exchanges = nullptr)
      : spec_(std::move(spec)), tables_(std::move(tables)), exchanges_(exchanges) {
    for (const auto& table : tables_) {
      caches_.emplace_back((table->config().cache_rows + 1) * FloatsOf(table->config()), -99);
    }
    Reopen();
  }

  void Reopen() {
    planner_ = nullptr;
    planner_ = Planner::Start(spec_, tables_, exchanges_);
  }
  void Close() { planner_ = nullptr; }
  Planner& planner() { return *planner_; }
  const PlannerSpec& spec() const { return spec_; }
  Table& table(size_t m) { return *tables_[m]; }
  const std::shared_ptr<Table>& shared_table(size_t m) const { return tables_[m]; }
  void CopyCachesOf(const PlayedDevice& other) { caches_ = other.caches_; }
  BatchId batch() const { return batch_; }
  const Lookup& lookup(size_t m) const { return lookups_[m]; }
  const std::vector<Item>& rest_of_lookup() const { return rest_; }
  size_t floats(size_t m) const { return FloatsOf(tables_[m]->config()); }
  float* record(size_t m, int32_t row) { return &caches_[m].at(row * floats(m)); }

  std::shared_ptr<channels::Channel> channel(const std::string& suffix) const {
    return channels::FindInProcess(planner_->number(), spec_.prefix + "_" + suffix);
  }
  // Throws the error of an abnormal message, or InputEnded.
  Message Receive(const std::string& suffix) {
    const std::optional<Message> message = channel(suffix)->Receive(kPatient);
    if (!message) throw std::logic_error("Nothing came on " + suffix);
    if (message->kind == Message::Kind::kAbnormal) throw Error(message->code, message->text);
    if (message->kind == Message::Kind::kEndOfSequence) throw InputEnded();
    return *message;
  }
  void Send(const std::string& suffix, std::vector<Item> items) {
    ASSERT_TRUE(channel(suffix)->Send(Message::Of(std::move(items)), kPatient));
  }

  void Hint(const std::vector<Group>& groups) {
    for (size_t m = 0; m < groups.size(); ++m) {
      const bool counts = tables_[m]->config().keeps_history();
      staged::Hint(table(m), groups[m].keys.data(), counts ? groups[m].counts.data() : nullptr,
                   groups[m].keys.size());
    }
  }

  // The parts of a step, in their order.

  void Ask(const std::vector<Group>& groups) {
    batch_ = NewBatchId();
    std::vector<Item> items = {Numbers({kBegin, 0, 0, 0})};
    for (size_t m = 0; m < groups.size(); ++m) {
      Group group = groups[m];
      const int64_t size = spec_.peers ? spec_.peers->own_sizes[m] : spec_.sizes[m];
      if (spec_.mode == Mode::kMirror && size > 0) {
        group.keys.resize(std::max<size_t>(group.keys.size(), size), kNoKey);
        group.counts.resize(group.keys.size());
      }
      items.insert(items.end(), {Numbers({batch_}), Item::Of(group.keys), Item::Of(group.counts),
                                 Numbers({group.time})});
    }
    Send("request", items);
  }
  void TakeGo() { go_ = *Receive("go").items.at(0).data<int64_t>(); }
  void TakeLookup() {
    const Message message = Receive("lookup");
    auto item = message.items.begin();
    sequence_ = *item++->data<int64_t>();
    lookups_.resize(tables_.size());
    for (Lookup& each : lookups_) {
      for (auto* part :
           {&each.rows, &each.update_rows, &each.found, &each.in_rows, &each.out_rows}) {
        part->assign(item->data<int32_t>(), item->data<int32_t>() + item->size());
        ++item;
      }
    }
    rest_.assign(item, message.items.end());
  }
  void SendVictims(size_t m) {
    if (spec_.mode == Mode::kVictims) SendRecords(m, lookups_[m].out_rows);
  }
  // Of only the first `share` of them.
  void TakeIncoming(size_t m, double share = 1) {
    const Item records = Receive(std::to_string(m) + "_h2d").items.at(0);
    const std::vector<int32_t>& rows = lookups_[m].in_rows;
    ASSERT_EQ(records.size(), rows.size() * floats(m));
    for (size_t i = 0; i < share * rows.size(); ++i) {
      std::copy_n(records.data<float>() + i * floats(m), floats(m), record(m, rows[i]));
    }
  }
  void SaySwapped() { Send("request", {Numbers({kSwapped, 0, go_, sequence_})}); }
  void TakeAck() { Receive("ack"); }

  void Swap() {
    TakeLookup();
    for (size_t m = 0; m < tables_.size(); ++m) {
      SendVictims(m);
      TakeIncoming(m);
    }
    SaySwapped();
    TakeAck();
  }
  void Fetch(const std::vector<Group>& groups) {
    Ask(groups);
    TakeGo();
    Swap();
  }

  // The weights that the step gathers for its first `n` keys.
  std::vector<float> Values(size_t m, size_t n) {
    const size_t dim = tables_[m]->config().dim();
    std::vector<float> values(n * dim);
    for (size_t i = 0; i < n; ++i) {
      if (lookups_[m].found.at(i))
        std::copy_n(record(m, lookups_[m].rows[i]), dim, &values[i * dim]);
    }
    return values;
  }

  void Write(size_t m, const std::vector<int32_t>& rows, float rate) {
    for (const int32_t row : rows) {
      if (row != kNoRow) Train(record(m, row), floats(m), rate);
    }
  }
  void Update(size_t m, std::vector<int32_t> rows, float rate) {
    const bool is_mirrored = spec_.mode == Mode::kMirror;
    std::shared_ptr<void> lease;
    if (!is_mirrored) lease = DeviceCache(table(m), Access::kKeepsRows).BeginUpdate(batch_);
    Write(m, rows, rate);
    std::replace(rows.begin(), rows.end(), kNoRow, SpareRow(table(m).config()));
    if (!is_mirrored) {
      return DeviceCache(table(m), Access::kKeepsRows)
          .FinishUpdate(false, {0, 1}, rows.data(), AsBytes(Records(m, rows).data<float>()),
                        rows.size());
    }
    SendRecords(m, rows);
    Send("request", {Numbers({kUpdated, static_cast<int64_t>(m), go_, 0}), Item::Of(rows)});
    TakeAck();
  }

  // What the ops of a save do first, so that the host can read the cache.
  void Flush(size_t m) {
    if (spec_.mode == Mode::kMirror) return;
    DeviceCache cache(table(m), Access::kKeepsRows);
    if (spec_.writes_through) return cache.Settle();
    std::vector<int32_t> rows(cache.RowsToCopy(0, table(m).config().cache_rows));
    std::iota(rows.begin(), rows.end(), 0);
    cache.Copy(rows.data(), AsBytes(Records(m, rows).data<float>()), rows.size(), true);
  }

  void SendRecords(size_t m, const std::vector<int32_t>& rows) {
    Send(std::to_string(m) + "_d2h", {Records(m, rows)});
  }
  static Item Numbers(const std::vector<int64_t>& numbers) { return Item::Of(numbers); }

 private:
  Item Records(size_t m, const std::vector<int32_t>& rows) {
    const Item records =
        Item::Allocate<float>({static_cast<int64_t>(rows.size()), static_cast<int64_t>(floats(m))});
    for (size_t i = 0; i < rows.size(); ++i) {
      std::copy_n(record(m, rows[i]), floats(m), records.data<float>() + i * floats(m));
    }
    return records;
  }

  const PlannerSpec spec_;
  const std::vector<std::shared_ptr<Table>> tables_;
  Exchanges* const exchanges_;
  std::vector<std::vector<float>> caches_;
  std::shared_ptr<Planner> planner_;
  BatchId batch_ = 0;
  int64_t go_ = 0, sequence_ = 0;
  std::vector<Lookup> lookups_;
  std::vector<Item> rest_;
};

// The same table, swapped in the step, with its cache on the host.
class InStepTable {
 public:
  explicit InStepTable(const TableConfig& config)
      : table(std::make_shared<Table>(config)), cache_(config.cache_rows * FloatsOf(config)) {
    table->Reset();
  }

  void Fetch(const Group& group) {
    const size_t n = group.keys.size();
    batch = NewBatchId();
    values.resize(n * table->config().dim());
    update_rows.resize(n);
    const auto flags = std::make_unique<bool[]>(n);
    table->Observe(batch, group.keys.data(), group.counts.data(), n, group.time);
    table->Fetch(batch, {{AsBytes(field(0)), AsBytes(field(1))}, nullptr}, group.keys.data(), n,
                 values.data(), update_rows.data(), flags.get());
    found.assign(flags.get(), flags.get() + n);
  }

  void Update(const std::vector<int32_t>& rows, float rate) {
    const std::shared_ptr<void> lease = table->LeaseRows(batch);
    const size_t dim = table->config().dim();
    std::vector<float> record(2 * dim);
    for (const int32_t row : rows) {
      if (row == kNoRow) continue;
      for (size_t f = 0; f < 2; ++f) std::copy_n(field(f) + row * dim, dim, &record[f * dim]);
      Train(record.data(), record.size(), rate);
      for (size_t f = 0; f < 2; ++f) std::copy_n(&record[f * dim], dim, field(f) + row * dim);
    }
  }

  const std::shared_ptr<Table> table;
  BatchId batch = 0;
  std::vector<float> values;
  std::vector<int32_t> update_rows, found;

 private:
  float* field(size_t f) { return cache_.data() + f * cache_.size() / 2; }

  std::vector<float> cache_;
};

inline TableConfig StagedConfig(const std::string& name, int64_t cache_rows) {
  TableConfig config;
  config.name = name;
  config.layout = RecordLayout(3);
  config.layout.AddSlot("slot", 0.5);
  config.initializer.distribution = Distribution::kUniform;
  config.initializer.spread = 1;
  config.cache_rows = cache_rows;
  config.ddr_rows = 1 << 20;
  return config;
}

inline std::shared_ptr<Table> EmptyTable(const TableConfig& config) {
  const auto table = std::make_shared<Table>(config);
  table->Reset();
  return table;
}

inline PlannerSpec SpecOf(Mode mode, std::vector<int64_t> sizes = {kUnpadded}) {
  PlannerSpec spec;
  spec.prefix = "test";
  spec.mode = mode;
  spec.sizes = std::move(sizes);
  return spec;
}

inline Group GroupOf(std::vector<Key> keys, int64_t time = kNoTime) {
  const size_t n = keys.size();
  return {std::move(keys), std::vector<int32_t>(n, 1), time};
}

}  // namespace mxrec::staged
