#include <fstream>

#include "engine/ssd/random_reads.h"
#include "engine/ssd/scratch_file.h"
#include "engine/tests/checked_store.h"

namespace mxrec {
namespace {

std::vector<std::string> NamesIn(const std::string& directory) {
  return FileSystem::OrReal(nullptr).List(directory);
}

TEST(Ssd, AgreesWithAMap) {
  const std::pair<int, DType> shapes[] = {
      {1, DType::kFloat16}, {33, DType::kBfloat16}, {2500, DType::kFloat32}};
  for (const auto& [dim, dtype] : shapes) {
    SCOPED_TRACE(dim);
    const TemporaryDirectory root;
    const size_t batch = 4 + 150 / (1 + dim / 20), keys = 15 * batch;
    constexpr int kAge = 40;
    TableConfig config = CheckedStore::Config(dim, batch, batch / 2, {root / "a", root / "b"});
    config.layout = RecordLayout(dim, dtype);
    config.layout.AddSlot("by row", 0, true);
    config.layout.AddSlot("by value", 0, false);
    config.eviction_threshold = kAge;
    {
      CheckedStore store(config);
      std::mt19937 random(dim);
      std::deque<std::vector<Key>> coming;
      for (int time = 0; time < 150; ++time) {
        while (coming.size() < 3) {
          coming.push_back(SomeKeys(random, batch, keys));
          if (random() % 3 != 0) store->ReadAhead(coming.back().data(), coming.back().size());
        }
        if (random() % 8 == 0) coming.pop_front();  // Hinted, and never trained on.
        ASSERT_NO_FATAL_FAILURE(store.Step(coming.front(), time));
        coming.pop_front();
        if (random() % 10 == 0) store.CheckRead({3, 3, Key(keys), 4, Key(random() % keys), 3});
        if (random() % 30 == 0) store.CheckScan();
        if (random() % 30 == 0) store.EvictUpTo(time - kAge);
      }
      store.CheckScan();
      store.CheckRead(KeyRange(0, keys));
      EXPECT_GT(store.Stat("ssd_read_ahead_hits"), 0);
      EXPECT_GT(store.Stat("ssd_compacted"), 0);
      EXPECT_EQ(store.Stat("ssd_errors"), 0);
    }
    EXPECT_TRUE(NamesIn(root / "a").empty() && NamesIn(root / "b").empty());
  }
}

TEST(Ssd, FilesStayUnderTwiceTheDataAndFew) {
  const TemporaryDirectory root(FastTemporaryRoot());
  CheckedStore store(CheckedStore::Config(16, 200, 100, {root.path()}));
  store.Load(KeyRange(0, 20000));
  std::mt19937 random(1);
  for (int step = 0; step < 200; ++step) {
    store.Step(SomeKeys(random, 200, 20000));
    ASSERT_LT(store.Stat("ssd_bytes"), 2 * 128 * store.Stat("ssd_keys"));
    ASSERT_LE(store.Stat("ssd_files"), 42);
  }
  store.CheckScan();
}

TEST(Ssd, GivesSpaceBackAfterEviction) {
  const TemporaryDirectory root(FastTemporaryRoot());
  TableConfig config = CheckedStore::Config(16, 5000, 1, {root.path()});
  config.eviction_threshold = 5;
  CheckedStore store(config);
  for (Key first : {0, 5000, 10000}) store.Step(KeyRange(first, 5000), 0);
  store.Step({7}, 10);
  EXPECT_GT(store.Stat("ssd_bytes"), 1 << 20);
  store.EvictUpTo(5);
  store.Step({7}, 10);
  EXPECT_LE(store.Stat("ssd_bytes"), 32 << 10);
}

TEST(Ssd, RecordsThatAreUsedStayInDdr) {
  const TemporaryDirectory root(FastTemporaryRoot());
  CheckedStore store(CheckedStore::Config(2, 20, 400, {root.path()}));
  int64_t misses_when_warm = 0;
  for (Key step = 0; step < 300; ++step) {
    if (step == 100) misses_when_warm = store.Stat("ssd_hits");
    std::vector<Key> keys = KeyRange(1000 + 10 * step, 10);  // Never seen again.
    for (Key key : KeyRange(step % 10 * 10, 10)) keys.push_back(key);
    store.Step(keys);
  }
  EXPECT_GT(store.Stat("ssd_keys"), 2000);
  EXPECT_EQ(store.Stat("ssd_hits"), misses_when_warm);
}

TEST(Ssd, DdrShrinksAsTheIndexGrowsIntoTheRamLimit) {
  const TemporaryDirectory root(FastTemporaryRoot());
  TableConfig config = CheckedStore::Config(8, 200, 0, {root.path()});
  config.max_ram_bytes = 800'000;
  CheckedStore store(config);
  int64_t most_ddr_bytes = 0;
  for (Key first = 0; first < 20000; first += 200) {
    store.Step(KeyRange(first, 200));
    store.Step({});
    ASSERT_LE(store.Stat("ddr_bytes") + store.Stat("index_bytes"), config.max_ram_bytes + 1024);
    most_ddr_bytes = std::max(most_ddr_bytes, store.Stat("ddr_bytes"));
  }
  EXPECT_GT(most_ddr_bytes, 500'000);
  EXPECT_LT(store.Stat("ddr_bytes"), 400'000);
  store.CheckScan();
}

TEST(Ssd, AHintedStepDoesNotReadTwice) {
  const TemporaryDirectory root;
  CheckedStore store(CheckedStore::Config(16, 10, 1, {root.path()}));
  store.Load(KeyRange(0, 3000));
  const std::vector<Key> keys = {100, 500, 900};
  store->ReadAhead(keys.data(), keys.size());
  store->ReadAhead(keys.data(), keys.size());
  store.Step(keys);
  EXPECT_EQ(store.Stat("ssd_read_ahead_hits"), 3);
  EXPECT_EQ(store.Stat("ssd_reads"), 3);
}

TEST(Ssd, HintsBeyondTheBufferWaitForRoom) {
  const TemporaryDirectory root(FastTemporaryRoot());
  constexpr size_t kBatch = 200;  // 13 MB, so two fit.
  TableConfig config = CheckedStore::Config(kMaxDim, 1, 1, {root.path()});
  RowStore store(config, 0);
  const std::vector<Key> keys = KeyRange(0, 4 * kBatch);
  std::vector<float> record(FloatsOf(config));
  for (Key key : keys) {
    record[0] = key;
    store.Load(&key, AsBytes(record.data()), 1);
  }
  for (size_t i = 0; i < 3; ++i) store.ReadAhead(&keys[1 + i * kBatch], kBatch);
  std::vector<float> rows(kBatch * kMaxDim);
  bool found[kBatch];
  for (size_t i = 0; i < 3; ++i) {
    store.Read(&keys[1 + i * kBatch], kBatch, AsBytes(rows.data()), found);
    EXPECT_EQ(rows[7 * kMaxDim], 8 + i * kBatch);
  }
  EXPECT_EQ(StatOf(store, "ssd_read_ahead_hits"), int64_t{3 * kBatch});
}

TEST(Ssd, AThrowFromTheSinkHarmsNothing) {
  const TemporaryDirectory root(FastTemporaryRoot());
  CheckedStore store(CheckedStore::Config(64, 1, 1, {root.path()}));
  store.Load(KeyRange(0, 2000));
  int calls = 0;
  const auto sink = [&](const Key*, const std::byte*, size_t) {
    if (++calls == 2) Fail(Code::kResourceExhausted, "The sink is full.");
  };
  EXPECT_STREQ(ErrorOf([&] { store->ScanRecords(Selection::kAll, sink); }).value().what(),
               "The sink is full.");
  store.CheckScan();
}

TEST(RandomReads, BothMethodsReadAndCheck) {
  const TemporaryDirectory root;
  FileSystem& system = FileSystem::OrReal(nullptr);
  const RecordFormat format(3 * sizeof(float));
  constexpr size_t kRecords = 300, kStride = 9001;
  const Pages bytes(RoundUp(kRecords * kStride, kDirectAlignment));
  const auto file = system.Create(root / "records", Caching::kDirect);
  std::vector<float> expected(3 * kRecords), records(expected.size());
  std::iota(expected.begin(), expected.end(), 1);
  std::vector<RecordRead> reads;
  for (size_t i = 0; i < kRecords; ++i) {
    format.Pack(i, AsBytes(&expected[3 * i]), bytes.as<char>() + i * kStride);
    reads.push_back({0, i * kStride, file.get(), Key(i), AsBytes(&records[3 * i])});
  }
  file->Write(0, bytes.as<char>(), bytes.bytes());
  for (const ReadMethod method : {ReadMethod::kAioIfPresent, ReadMethod::kThreads}) {
    std::fill(records.begin(), records.end(), 0);
    ReadRecords(system, format, reads, method);
    EXPECT_EQ(records, expected);
    ++reads[200].key;
    EXPECT_TRUE(Mentions(ErrorOf([&] { ReadRecords(system, format, reads, method); }),
                         "damaged at byte " + std::to_string(200 * kStride)));
    --reads[200].key;
  }
}

TEST(ScratchFiles, OnlyOrphansAreRemoved) {
  const TemporaryDirectory root;
  FileSystem& system = FileSystem::OrReal(nullptr);
  const auto live = CreateScratchFile(system, root.path(), "../a label");
  const auto name = [](char digit) { return "mx_rec-t-" + std::string(16, digit) + ".segment"; };
  std::ofstream(root / name('0')) << "Named like one of ours.";
  std::ofstream(root / "mx_rec-t.segment") << "MXRECSSD";
  std::ofstream(root / (name('1') + ".copy")) << "MXRECSSD";
  std::filesystem::create_symlink("mx_rec-t.segment", root / name('2'));
  std::filesystem::create_directory(root / name('3'));
  const std::vector<std::string> kept = NamesIn(root.path());
  ASSERT_EQ(kept.size(), 6u);
  std::ofstream(root / name('4')) << "MXRECSSD and records";
  std::ofstream(root / name('5')) << "";
  PrepareScratchDirectory(system, root.path());
  EXPECT_EQ(NamesIn(root.path()), kept);
}

}  // namespace
}  // namespace mxrec
