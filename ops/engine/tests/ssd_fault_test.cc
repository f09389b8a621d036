#include <fstream>

#include "engine/tests/checked_store.h"

namespace mxrec {
namespace {

constexpr Key kKeys = 60;

// Loads, trains, reads and scans. After each error it heals the disk, checks that nothing is lost,
// and tries again. Returns the number of errors.
int Exercise(FaultyFileSystem& system, const std::string& directory) {
  int errors = 0;
  std::optional<CheckedStore> store;
  const auto attempt = [&](auto action) {
    const std::optional<Error> error = ErrorOf(action);
    if (!error) return;
    ++errors;
    EXPECT_TRUE(Mentions(error, "Table 'items'") && Mentions(error, directory)) << error->what();
    system.Heal();
    // What was already in flight may fail once more.
    if (ErrorOf(action)) action();
    store->CheckScan();
  };
  attempt([&] { store.emplace(CheckedStore::Config(96, 12, 4, {directory}, &system)); });
  attempt([&] { store->Load(KeyRange(0, kKeys)); });
  std::mt19937 random(0);
  for (int step = 0; step < 10; ++step) {
    const std::vector<Key> keys = SomeKeys(random, 12, kKeys + 10);
    if (step % 2 == 0) (*store)->ReadAhead(keys.data(), keys.size());
    attempt([&] { store->Step(keys); });
  }
  attempt([&] { store->CheckRead(KeyRange(0, kKeys)); });
  attempt([&] { store->CheckScan(); });
  EXPECT_GE(store->size(), size_t{kKeys});
  return errors;
}

TEST(SsdFaults, AFailureAtEachCallLosesNothing) {
  const TemporaryDirectory root(FastTemporaryRoot());
  for (const int64_t lasting : {1, 1 << 30}) {
    int errors = 0;
    for (int64_t call = 0;; ++call) {
      SCOPED_TRACE(call);
      FaultyFileSystem system;
      system.FailCall(call, EIO, lasting);
      errors += Exercise(system, root.path());
      if (system.faults() == 0) break;
    }
    EXPECT_GT(errors, lasting == 1 ? 3 : 40);
  }
  EXPECT_TRUE(FileSystem::OrReal(nullptr).List(root.path()).empty());
}

TEST(SsdFaults, ADiskThatFillsAtAnyPointLosesNothing) {
  const TemporaryDirectory root(FastTemporaryRoot());
  int errors = 0;
  for (uint64_t room = 0;; room += kDirectAlignment) {
    SCOPED_TRACE(room);
    FaultyFileSystem system;
    system.FillAfter(room);
    errors += Exercise(system, root.path());
    if (system.faults() == 0) break;
  }
  EXPECT_GT(errors, 10);
}

TEST(SsdFaults, ShortReadsAndWritesAreCompleted) {
  struct ShortCalls : FaultyFileSystem {
    int Intercept(IoCall, const std::string&, size_t* bytes) override {
      if (bytes != nullptr) *bytes = std::min(*bytes, kDirectAlignment);
      return 0;
    }
  } system;
  const TemporaryDirectory root;
  EXPECT_EQ(Exercise(system, root.path()), 0);
}

TEST(SsdFaults, AFullDiskStopsGrowthButNotASave) {
  const TemporaryDirectory root(FastTemporaryRoot());
  FaultyFileSystem system;
  CheckedStore store(CheckedStore::Config(32, 50, 50, {root.path()}, &system));
  system.FillAfter(100'000);
  std::optional<Error> error;
  for (Key first = 0; first < 5000; first += 50) {
    error = ErrorOf([&] { store.Step(KeyRange(first, 50)); });
  }
  EXPECT_EQ(error.value().code(), Code::kResourceExhausted);
  EXPECT_TRUE(Mentions(error, "Free some space"));
  EXPECT_LT(store.size(), 1200u);
  store.CheckScan();
  system.Heal();
  store.Step(KeyRange(0, 50));
  EXPECT_LE(store.Stat("ddr_keys"), 100);
}

TEST(SsdFaults, AnotherDirectoryTakesOverFromAFullOne) {
  struct OneIsFull : FileSystem {
    int Intercept(IoCall call, const std::string& path, size_t*) override {
      return call == IoCall::kWrite && path.find("/full/") != std::string::npos ? ENOSPC : 0;
    }
  } system;
  const TemporaryDirectory root(FastTemporaryRoot());
  CheckedStore store(CheckedStore::Config(32, 50, 50, {root / "full", root / "roomy"}, &system));
  store.Load(KeyRange(0, 1000));
  std::mt19937 random(2);
  for (int step = 0; step < 100; ++step) store.Step(SomeKeys(random, 50, 2000));
  EXPECT_GT(store.Stat("ssd_errors"), 0);
  EXPECT_GT(store.Stat("ssd_keys"), 1000);
  EXPECT_LT(store.Stat("ssd_bytes"), 3 * 256 * store.Stat("ssd_keys"));
  store.CheckScan();
}

// The file and the offset at which `key` is stored.
std::pair<std::string, size_t> FindStored(const std::string& directory, Key key) {
  for (const auto& entry : std::filesystem::directory_iterator(directory)) {
    std::ostringstream bytes;
    bytes << std::ifstream(entry.path()).rdbuf();
    const size_t offset = bytes.str().find(reinterpret_cast<const char*>(&key), 0, sizeof key);
    if (offset != std::string::npos) return {entry.path(), offset};
  }
  throw std::runtime_error("The key is in no file.");
}

TEST(SsdFaults, DamageIsReportedAndStaysWithItsRecord) {
  constexpr Key kDamaged = 0x1122334455667788;
  for (const size_t byte : {0, 8, 263, 267}) {  // The key, the floats and the checksum.
    const TemporaryDirectory root(FastTemporaryRoot());
    CheckedStore store(CheckedStore::Config(32, 50, 1, {root.path()}));
    store.Load({0, 1, kDamaged});
    store.Load(KeyRange(2, 998));
    const auto [path, offset] = FindStored(root.path(), kDamaged);
    std::fstream file(path);
    const char flipped = file.seekg(offset + byte).get() ^ 1;
    file.seekp(offset + byte).put(flipped).flush();

    for (Key step = 0; step < 60; ++step) store.Step(KeyRange(step % 20 * 50, 50));
    for (const std::optional<Error>& error :
         {ErrorOf([&] { store.Step({kDamaged}); }), ErrorOf([&] { store.CheckScan(); })}) {
      EXPECT_EQ(error.value().code(), Code::kDataLoss);
      EXPECT_TRUE(Mentions(error, path + "' is damaged at byte " + std::to_string(offset)));
    }
    store.CheckRead(KeyRange(0, 1000));
  }
}

TEST(SsdFaults, AFileThatIsCutShortIsReported) {
  const TemporaryDirectory root;
  CheckedStore store(CheckedStore::Config(32, 1, 1, {root.path()}));
  store.Load({0, 0x1122334455667788});
  store.Load(KeyRange(1, 1000));
  const std::string path = FindStored(root.path(), 0x1122334455667788).first;
  std::filesystem::resize_file(path, 100);
  EXPECT_TRUE(Mentions(ErrorOf([&] { store.CheckRead(KeyRange(0, 10)); }), path + "' is damaged"));
  EXPECT_TRUE(Mentions(ErrorOf([&] { store.CheckScan(); }), path + "' is damaged"));
}

}  // namespace
}  // namespace mxrec
