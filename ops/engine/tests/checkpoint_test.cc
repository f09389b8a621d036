#include "engine/tests/saved_table.h"

namespace mxrec::checkpoint {
namespace {

size_t FilesIn(const std::string& directory) {
  return FileSystem::OrReal(nullptr).List(directory).size();
}

TEST(Checkpoint, RandomStepsSavesAndRestoresMatchAPlainMap) {
  const TemporaryDirectory directory(FastTemporaryRoot());
  const TableConfig config = LiveTable::Config();
  std::mt19937 random(1);
  LiveTable table(config);
  Held expected;
  size_t increments = 0;
  for (int64_t step = 0; step < 300; ++step) {
    table.Train(SomeKeys(random, 4, 100), step / 8, &expected);
    if (random() % 4 == 0) table.Evict(step / 8, &expected);
    if (random() % 5 != 0) continue;
    const std::string prefix = directory / std::to_string(random() % 3);
    const std::string manifest = table.Save(prefix);
    const size_t files = ParseManifest(manifest, prefix).shards[0].segments.size();
    ASSERT_LE(files, 4u);
    ASSERT_EQ(FilesIn(prefix + ".sparse"), files);
    increments += files > 1;
    ASSERT_TRUE(LiveTable(config).Restore(prefix, manifest).held() == expected);
    ASSERT_TRUE(LiveTable(ReadOnly(config)).Restore(prefix, manifest).held() == RowsOf(expected));
    if (random() % 3 == 0) table.Restore(prefix, manifest);
    if (random() % 8 == 0) std::filesystem::remove_all(prefix + ".sparse");
  }
  EXPECT_GT(increments, 20u);
}

TEST(Checkpoint, AnyNumberOfRanksRestoresOnAnyOther) {
  const TemporaryDirectory directory(FastTemporaryRoot());
  const std::string prefix = directory / "model";
  const auto config_of = [](int rank, int ranks, bool replicated) {
    TableConfig config = LiveTable::Config();
    config.rank = rank, config.ranks = ranks, config.replicated = replicated;
    return config;
  };
  const std::pair<int, bool> layouts[] = {{1, false}, {2, false}, {3, false}, {2, true}};
  for (const auto& [ranks, replicated] : layouts) {
    Held all;
    std::string shards, last;
    for (int rank = ranks; rank-- > 0;) {
      LiveTable table(config_of(rank, ranks, replicated));
      if (replicated) all = {};
      for (const Key end : {60, 70}) {
        for (Key key = end == 60 ? 0 : 55; key < end; ++key) {
          if (replicated || int(OwnerOf(key, ranks)) == rank) table.Train({key}, 1, &all);
        }
        last = table.Write(prefix);
      }
      EXPECT_EQ(last.empty(), replicated && rank != 0);
      if (rank == 0 && ranks > 1 && !replicated) {
        EXPECT_TRUE(Mentions(ErrorOf([&] { CommitShards(prefix, shards, ""); }), "each of"));
        EXPECT_TRUE(ErrorOf([&] { CommitShards(prefix, shards + last + last, ""); }));
      }
      shards += last;
    }
    EXPECT_TRUE(Mentions(ErrorOf([&] { CommitShards(prefix + "2", shards, ""); }), "ranks share"));
    const std::string manifest = CommitShards(prefix, shards, "");
    for (const auto& [new_ranks, new_replicated] : layouts) {
      for (int rank = 0; rank < new_ranks; ++rank) {
        Held own = all;
        for (const auto& [key, record] : all.records) {
          if (new_replicated || int(OwnerOf(key, new_ranks)) == rank) continue;
          own.records.erase(key), own.history.erase(key);
        }
        const TableConfig config = config_of(rank, new_ranks, new_replicated);
        EXPECT_TRUE(LiveTable(config).Restore(prefix, manifest).held() == own);
        EXPECT_TRUE(LiveTable(ReadOnly(config)).Restore(prefix, manifest).held() == RowsOf(own));
      }
    }
  }
}

TEST(Checkpoint, WhereNoLinkCanBeMadeASaveIsFull) {
  const TemporaryDirectory directory(FastTemporaryRoot());
  FaultyFileSystem system;
  LiveTable table(LiveTable::Config(&system));
  Held expected;
  table.Train(KeyRange(0, 16), 0, &expected);
  table.Save(directory / "1");
  table.Train({20}, 0, &expected);
  system.FailAll(IoCall::kLink, EXDEV);
  const std::string manifest = table.Save(directory / "2");
  EXPECT_EQ(FilesIn(directory / "2.sparse"), 1u);
  EXPECT_TRUE(table.Restore(directory / "2", manifest).held() == expected);
}

TEST(Checkpoint, AFileSystemWithNoLocksWorks) {
  const TemporaryDirectory directory(FastTemporaryRoot());
  FaultyFileSystem system;
  system.FailAll(IoCall::kLock, ENOLCK);
  TableConfig config = LiveTable::Config(&system);
  config.max_increments = 0;
  LiveTable table(config);
  table.Save(directory / "model");
  table.Save(directory / "model");
  EXPECT_EQ(FilesIn(directory / "model.sparse"), 1u);
}

TEST(Checkpoint, RowsThatAreDamagedAfterARestoreAreNotSavedAgain) {
  const TemporaryDirectory directory(FastTemporaryRoot());
  const std::string prefix = directory / "model";
  LiveTable table(LiveTable::Config()), reader(ReadOnly(LiveTable::Config()));
  Held expected;
  table.Train(KeyRange(0, 16), 0, &expected);
  const std::string manifest = table.Save(prefix);
  reader.Restore(prefix, manifest);
  const std::string path = std::filesystem::directory_iterator(prefix + ".sparse")->path();
  const std::string whole = BytesOf(path);
  for (const size_t place : {40, 200}) {  // A key, and a row.
    std::string damaged = whole;
    damaged[place] ^= 0x40;
    PutBytes(path, damaged);
    EXPECT_TRUE(Mentions(ErrorOf([&] { reader.Save(directory / "export"); }), path));
  }
}

// Faults: each call in turn fails once, or from then on.

struct Fault {
  int error;
  int64_t count;
};
constexpr Fault kFaults[] = {{EIO, 1}, {ENOSPC, 1 << 20}};

TEST(CheckpointFaults, ASaveThatFailsAtAnyCallLosesNothing) {
  testing::internal::CaptureStderr();
  for (const char* name : {"old", "new"}) {
    for (const auto [error, count] : kFaults) {
      int failures = 0;
      for (int64_t call = 0;; ++call) {
        const TemporaryDirectory directory(FastTemporaryRoot());
        const std::string old_prefix = directory / "old", prefix = directory / name;
        FaultyFileSystem system;
        LiveTable table(LiveTable::Config(&system)), other(LiveTable::Config());
        Held expected;
        table.Train(KeyRange(0, 8), 0, &expected);
        table.Train(KeyRange(8, 16), 4, &expected);
        const std::string old_manifest = table.Save(old_prefix);
        const Held old = expected;
        LiveTable(LiveTable::Config()).Write(directory / "orphan");
        table.Train({3, 30}, 5, &expected);
        table.Evict(5, &expected);

        system.FailCall(call, error, count);
        std::string manifest;
        const auto failure = ErrorOf([&] { manifest = table.Save(prefix); });
        system.Heal();
        if (failure) {
          ++failures;
          ASSERT_TRUE(Mentions(failure, std::generic_category().message(error))) << failure->what();
          ASSERT_TRUE(other.Restore(old_prefix, old_manifest).held() == old);
          ASSERT_TRUE(table.held() == expected);
          manifest = table.Save(prefix);
        }
        ASSERT_TRUE(other.Restore(prefix, manifest).held() == expected) << call;
        if (system.faults() == 0) break;
      }
      EXPECT_GT(failures, 10);
    }
  }
  EXPECT_NE(testing::internal::GetCapturedStderr().find("older files are left"), std::string::npos);
}

TEST(CheckpointFaults, ARestoreThatFailsAtAnyCallLeavesTheTable) {
  const TemporaryDirectory directory(FastTemporaryRoot());
  const std::string prefix = directory / "model";
  LiveTable source(LiveTable::Config());
  Held first, second;
  source.Train(KeyRange(0, 16), 0, &first);
  const std::string first_manifest = source.Save(directory / "first");
  source.Train(KeyRange(10, 12), 1, &(second = first));
  const std::string manifest = source.Save(prefix);

  FaultyFileSystem system;
  TableConfig on_ssd = LiveTable::Config(&system);
  on_ssd.ddr_rows = 4, on_ssd.ssd_rows = 100, on_ssd.ssd_directories = {directory / "ssd"};
  const TableConfig in_ram = LiveTable::Config(&system);
  for (const TableConfig& config : {in_ram, ReadOnly(in_ram), on_ssd}) {
    const auto visible = [&](const Held& held) { return config.read_only ? RowsOf(held) : held; };
    int failures = 0;
    for (int64_t call = 0, faults = -1; faults != system.faults(); ++call) {
      faults = system.faults();
      LiveTable table(config);
      table.Restore(directory / "first", first_manifest);
      system.FailCall(call);
      const auto failure = ErrorOf([&] { table.Restore(prefix, manifest); });
      system.Heal();
      failures += failure.has_value();
      ASSERT_TRUE(!failure || Mentions(failure, "Input/output error")) << failure->what();
      ASSERT_TRUE(table.held() == visible(failure ? first : second));
    }
    EXPECT_GE(failures, 8);
  }
}

// Large enough that other threads do the I/O, on a real disk so that it is direct.
TEST(CheckpointFaults, AFullDiskOrAFailedReadInALargeFileIsReported) {
  const TemporaryDirectory directory;
  const std::string prefix = directory / "model";
  FaultyFileSystem system;
  LiveTable table(LiveTable::Config(&system, kMaxDim));
  Held expected;
  for (Key first = 0; first < 80; first += 16) table.Train(KeyRange(first, 16), 0, &expected);
  for (const uint64_t room : {100'000, 1'000'000, 5'000'000}) {
    system.FillAfter(room);
    EXPECT_TRUE(Mentions(ErrorOf([&] { table.Save(prefix); }), "No space left"));
    EXPECT_EQ(FilesIn(prefix + ".sparse"), 0u);
  }
  system.Heal();
  const std::string manifest = table.Save(prefix);
  for (const int64_t call : {3, 4}) {
    system.FailCall(call);
    EXPECT_TRUE(Mentions(ErrorOf([&] { table.Restore(prefix, manifest); }), "Cannot read"));
  }
  EXPECT_TRUE(table.Restore(prefix, manifest).held() == expected);
}

}  // namespace
}  // namespace mxrec::checkpoint
