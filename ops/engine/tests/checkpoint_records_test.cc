// Checkpoints of 16-bit weights and row-wise slots, and restores from one layout into another.

#include "engine/tests/saved_table.h"

namespace mxrec::checkpoint {
namespace {

constexpr DType kEveryDType[] = {DType::kFloat32, DType::kBfloat16, DType::kFloat16};
constexpr size_t kOddDim = 3;

TableConfig ConfigOfRecords(DType dtype, bool row_wise, int rank = 0, int ranks = 1) {
  TableConfig config = LiveTable::Config();
  config.layout = RecordLayout(kOddDim, dtype);
  config.layout.AddSlot("sum", 0.5, row_wise);
  config.layout.AddSlot("other", 0);
  config.rank = rank, config.ranks = ranks;
  return config;
}

// The first value needs 11 bits, which only bfloat16 lacks, and the second more than either has.
std::vector<float> RowOfKey(Key key, bool is_exact_in_bfloat16, bool is_float32) {
  return {is_exact_in_bfloat16 ? 1024.f : 1025.f, is_float32 ? 1 + 0x1p-20f : 1.f,
          static_cast<float>(key)};
}

void LoadRecord(Table& table, Key key, const std::vector<float>& row) {
  const RecordLayout& layout = table.config().layout;
  std::vector<float> record(layout.record_bytes() / sizeof(float), key + 0.1f);
  Narrow(layout.weights().dtype, row.data(), 1, kOddDim, AsBytes(record.data()));
  Table::Locked locked(table);
  locked.store().Erase(&key, 1);
  locked.store().Load(&key, AsBytes(record.data()), 1);
  locked.store().SetDirty(&key, 1);
}

std::shared_ptr<Table> EmptyTable(const TableConfig& config) {
  const auto table = std::make_shared<Table>(config);
  table->Reset();
  return table;
}

// With the weights widened. A table that is read in place has no slots.
std::map<Key, std::vector<float>> WidenedRecords(Table& table) {
  std::map<Key, std::vector<float>> all;
  Table::Locked locked(table);
  const RecordLayout& layout = table.config().layout;
  const size_t bytes = layout.record_bytes(), row_bytes = layout.weights().bytes();
  locked.rows().ScanRecords(Selection::kAll, [&](const Key* keys, const std::byte* at, size_t n) {
    for (size_t i = 0; i < n; ++i, at += bytes) {
      std::vector<float>& record = all[keys[i]] = std::vector<float>(kOddDim);
      Widen(layout.weights().dtype, at, 1, kOddDim, record.data());
      record.insert(record.end(), FloatsAt(at + row_bytes), FloatsAt(at + bytes));
    }
  });
  for (const auto& [key, record] : all) {
    std::vector<std::byte> row(row_bytes);
    std::vector<float> read(kOddDim);
    bool found = false;
    locked.rows().Read(&key, 1, row.data(), &found);
    Widen(layout.weights().dtype, row.data(), 1, kOddDim, read.data());
    EXPECT_TRUE(found && std::equal(read.begin(), read.end(), record.begin()));
  }
  return all;
}

TableConfig InPlace(TableConfig config) {
  const DType dtype = config.value_dtype();
  config = ReadOnly(config);
  config.layout = RecordLayout(kOddDim, dtype);
  return config;
}

TEST(CheckpointRecords, AChainRestoresIntoEveryLayoutOnOtherRanks) {
  const TemporaryDirectory directory(FastTemporaryRoot());
  const std::string prefix = directory / "model";
  testing::internal::CaptureStderr();
  for (const DType from : kEveryDType) {
    const bool was_row_wise = from != DType::kFloat16;
    std::string shards;
    for (int rank = 0; rank < 2; ++rank) {
      const auto table = EmptyTable(ConfigOfRecords(from, was_row_wise, rank, 2));
      for (const Key end : {60, 70}) {
        for (Key key = end == 60 ? 0 : 55; key < end; ++key) {
          if (int(OwnerOf(key, 2)) != rank) continue;
          // A record that an increment replaces need not fit the new type.
          const bool is_stale = end == 60 && key >= 55;
          LoadRecord(*table, key,
                     is_stale ? std::vector{1e6f, 0.f, 0.f} : RowOfKey(key, false, true));
        }
        const std::string shard = WriteShard(*table, prefix);
        if (end == 70) shards += shard;
      }
    }
    const std::string manifest = CommitShards(prefix, shards, "");
    ASSERT_EQ(ParseManifest(manifest, prefix).shards[0].segments.size(), 2u);
    for (const DType to : kEveryDType) {
      for (int kind = 0; kind < 3; ++kind) {
        const bool row_wise = kind == 1, is_in_place = kind == 2;
        std::map<Key, std::vector<float>> all;
        for (int rank = 0; rank < 3; ++rank) {
          const TableConfig config = ConfigOfRecords(to, row_wise, rank, 3);
          const auto table = EmptyTable(is_in_place ? InPlace(config) : config);
          StagedRestore(table, prefix, manifest, Contents::kEverything).Install();
          all.merge(WidenedRecords(*table));
        }
        ASSERT_EQ(all.size(), 70u);
        for (const auto& [key, record] : all) {
          std::vector<float> wanted =
              RowOfKey(key, from == DType::kBfloat16 || to == DType::kBfloat16,
                       from == DType::kFloat32 && to == from);
          if (!is_in_place) {
            const float sum = row_wise == was_row_wise ? key + 0.1f : 0.5f;
            wanted.insert(wanted.end(), row_wise ? 1 : kOddDim, sum);
            wanted.insert(wanted.end(), kOddDim, key + 0.1f);
          }
          ASSERT_EQ(record, wanted) << NameOf(from) << " to " << NameOf(to) << ", " << kind;
        }
      }
    }
  }
  const std::string warnings = testing::internal::GetCapturedStderr();
  EXPECT_NE(warnings.find("afresh: sum. These saved slots are left out: sum (row-wise)."),
            std::string::npos);
}

}  // namespace
}  // namespace mxrec::checkpoint
