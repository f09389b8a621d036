#include <deque>

#include "engine/tests/played_device.h"

namespace mxrec::staged {
namespace {

// Two tables under one planner, and their twins that swap in the step, driven by one seed.
class RandomProgram {
 public:
  static constexpr size_t kMembers = 2, kMostKeys = 12;

  explicit RandomProgram(unsigned seed) : random_(seed) {
    PlannerSpec spec = SpecOf(seed % 2 ? Mode::kMirror : Mode::kVictims, {});
    spec.writes_through = Chance(2);
    has_failures_ = seed % 4 < 2;
    micro_batches_ = !has_failures_ && Chance(4) ? 3 : 1;
    const bool shares_counts = Chance(3);
    std::vector<std::shared_ptr<Table>> tables;
    for (size_t m = 0; m < kMembers; ++m) {
      TableConfig config =
          StagedConfig("t" + std::to_string(m), kMostKeys * micro_batches_ + (Chance(2) ? 0 : 9));
      if (shares_counts || Chance(2)) config.access_threshold = 1 + random_() % 4;
      if (Chance(2)) config.eviction_threshold = 8;
      if (Chance(2)) config.max_increments = 3;
      if (Chance(2)) config.padding_keys = {3};
      config.rec_sdk_admission = Chance(2);
      if (Chance(3)) {
        config.ddr_rows = 6;
        config.ssd_rows = 1 << 20;
        config.ssd_directories = {directory_ / "ssd"};
      }
      spec.sizes.push_back(std::array{kUnpadded, kPowerOfTwo, int64_t{kMostKeys}}[random_() % 3]);
      tables.push_back(EmptyTable(config));
      twins_.emplace_back(config);
    }
    for (size_t m = 0; shares_counts && m < kMembers; ++m) {
      tables[m]->CountWith(*tables[0]);
      twins_[m].table->CountWith(*twins_[0].table);
    }
    device_.emplace(spec, tables);
  }

  void Run(int events) {
    for (int i = 0; i < events && !testing::Test::HasFailure(); ++i) {
      SCOPED_TRACE(i);
      Prefetch();
      if (!Chance(4)) device_->planner().WaitUntilIdle();
      Chance(4) ? Interrupt() : Step();
    }
    Compare();
    planned_ahead += StatsOf(device_->table(0))["planned_ahead"];
  }

  int64_t planned_ahead = 0;

 private:
  using Batch = std::vector<Group>;

  bool Chance(unsigned one_in) { return random_() % one_in == 0; }
  bool is_mirrored() const { return device_->spec().mode == Mode::kMirror; }

  Batch NewBatch() {
    Batch batch;
    ++time_;
    for (size_t m = 0; m < kMembers; ++m) {
      std::vector<Key> keys = KeyRange(-1, 45);
      std::shuffle(keys.begin(), keys.end(), random_);
      keys.resize(Chance(2) ? kMostKeys : random_() % kMostKeys);
      Group& group = batch.emplace_back(GroupOf(keys, time_));
      for (int32_t& count : group.counts) count += Chance(4);
    }
    return batch;
  }

  // Hints get lost, come out of order, and have other counts than their steps.
  void Prefetch() {
    while (coming_.size() < 3) {
      Batch batch = NewBatch();
      if (Chance(30)) device_->Hint(NewBatch());
      if (!Chance(30)) device_->Hint(batch);
      if (Chance(6) && !batch[0].counts.empty()) batch[0].counts[0] += 2;
      coming_.push_back(batch);
      if (Chance(30)) std::swap(coming_.front(), coming_.back());
    }
  }

  Batch Next() {
    const Batch batch = coming_.front();
    coming_.pop_front();
    return batch;
  }

  void Step() {
    const Batch batch = Next();
    device_->Fetch(batch);
    const float rate = 0.125f * (random_() % 8);
    for (size_t m = 0; m < kMembers; ++m) {
      twins_[m].Fetch(batch[m]);
      CompareLookups(m, batch[m].keys.size());
    }
    if (Chance(2)) device_->planner().WaitUntilIdle();
    if (Chance(20)) CompareAndMarkSaved();
    for (size_t m = 0; m < kMembers; ++m) {
      std::vector<int32_t> rows = device_->lookup(m).update_rows, twins = twins_[m].update_rows;
      if (micro_batches_ > 1) {
        rows = Accumulated(device_->table(m), device_->batch(), rows);
        twins = Accumulated(*twins_[m].table, twins_[m].batch, twins);
        if (rows.empty() && Chance(2)) continue;
      } else if (Chance(10)) {
        // A forward pass alone or, on a card, an update that does not get to the host.
        if (is_mirrored() && Chance(2)) device_->Write(m, rows, 7);
        if (is_mirrored() && Chance(2)) device_->SendRecords(m, {0});
        continue;
      }
      device_->Update(m, rows, rate);
      twins_[m].Update(twins, rate);
    }
    micro_batch_ = (micro_batch_ + 1) % micro_batches_;
  }

  std::vector<int32_t> Accumulated(Table& table, BatchId batch, std::vector<int32_t> rows) {
    rows.erase(std::remove(rows.begin(), rows.end(), kNoRow), rows.end());
    const std::vector<float> gradients(rows.size() * table.config().dim());
    return table
        .Accumulate(batch, rows.data(), gradients.data(), rows.size(), micro_batch_, micro_batches_)
        .rows();
  }

  void CompareLookups(size_t m, size_t n) {
    const PlayedDevice::Lookup& lookup = device_->lookup(m);
    ASSERT_EQ(lookup.rows.size(),
              PaddedLength(twins_[m].table->config(), n, device_->spec().sizes[m]));
    ASSERT_EQ(device_->Values(m, n), twins_[m].values);
    for (size_t i = 0; i < lookup.rows.size(); ++i) {
      ASSERT_EQ(lookup.found[i], i < n && twins_[m].found[i]);
      const int32_t twins = i < n ? twins_[m].update_rows[i] : kNoRow;
      ASSERT_EQ(lookup.update_rows[i] == kNoRow, twins == kNoRow);
      // Plans that came to nothing have not even changed which key leaves the cache next.
      if (!has_failures_) {
        ASSERT_EQ(lookup.update_rows[i], twins);
      }
    }
  }

  // It ends after any of its parts, and is settled in any of the ways there are.
  void FailedStep() {
    const Batch batch = Next();
    device_->Ask(batch);
    device_->TakeGo();
    std::vector<bool> is_committed(kMembers);
    int parts = random_() % (2 + 2 * kMembers);
    if (parts-- > 0) device_->TakeLookup();
    for (size_t m = 0; m < kMembers && parts-- > 0; ++m) {
      device_->SendVictims(m);
      is_committed[m] = !is_mirrored();
      if (parts-- > 0) device_->TakeIncoming(m, Chance(2) ? 1 : 0.5);
    }
    enum { kByNextStep, kByRefusal, kByFlush, kByChange, kByClosing, kWays };
    const int way = random_() % kWays;
    if (way == kByRefusal) {
      device_->Send("request", {PlayedDevice::Numbers({kSwapped, 0, -1, -1})});
      ASSERT_TRUE(Mentions(ErrorOf([&] { device_->TakeAck(); }), "an earlier run was cancelled"));
    }
    if (way == kByClosing) device_->Reopen();
    for (size_t m = 0; m < kMembers; ++m) {
      if (way == kByFlush) device_->Flush(m);
      if (way == kByChange) Table::Locked{device_->table(m)};
      const Group& group = batch[m];
      if (is_committed[m] || (is_mirrored() && way >= kByChange)) {
        twins_[m].Fetch(group);
      } else if (Table::Locked locked(*twins_[m].table); locked.store().shares_counts()) {
        locked.store().Observe(group.keys.data(), group.counts.data(), group.keys.size(),
                               group.time);
      }
    }
    if (way != kByNextStep && (way != kByFlush || !is_mirrored())) return;
    Prefetch();
    Step();
  }

  void Interrupt() {
    const size_t m = random_() % kMembers;
    Table &table = device_->table(m), &twin = *twins_[m].table;
    const unsigned number = random_() % 56;
    switch (number % 8) {
      case 0:
        return CompareAndMarkSaved();
      case 1:
        device_->Flush(m);
        ASSERT_EQ(table.Evict(), twin.Evict());
        return;
      case 2:
        if (table.config().access_threshold == kOff) return;
        table.SetAccessThreshold(number % 7);
        return twin.SetAccessThreshold(number % 7);
      case 3:
        return Chance(2) ? coming_.clear() : coming_.pop_front();
      case 4:
        return micro_batch_ == 0 && Chance(2) ? SaveAndRestore(m) : Compare();
      default:
        return has_failures_ ? FailedStep() : Step();
    }
  }

  void SaveAndRestore(size_t m) {
    device_->Flush(m);
    planned_ahead += m == 0 ? StatsOf(device_->table(0))["planned_ahead"] : 0;
    for (const auto& table : {device_->shared_table(m), twins_[m].table}) {
      const std::string prefix = directory_ / ("save" + std::to_string(++saves_));
      const std::string manifest = checkpoint::CommitShards(
          prefix, checkpoint::WriteShard(*table, prefix, true), "steps 7\n", nullptr);
      checkpoint::StagedRestore(table, prefix, manifest, checkpoint::Contents::kEverything)
          .Install();
    }
  }

  void Compare() {
    for (size_t m = 0; m < kMembers; ++m) {
      device_->Flush(m);
      Table &table = device_->table(m), &twin = *twins_[m].table;
      ASSERT_TRUE(HeldBy(table) == HeldBy(twin));
      if (table.config().max_increments > 0) {
        ASSERT_TRUE(HeldBy(table, Selection::kChanged) == HeldBy(twin, Selection::kChanged));
      }
      auto stats = StatsOf(table), twins = StatsOf(twin);
      for (const char* name :
           {"keys", "counted_keys", "steps", "admitted", "rejected", "evicted"}) {
        ASSERT_EQ(stats[name], twins[name]) << name;
      }
      if (has_failures_) continue;
      for (const char* name : {"cache_keys", "cache_hits", "swapped_out"}) {
        ASSERT_EQ(stats[name], twins[name]) << name;
      }
    }
  }

  void CompareAndMarkSaved() {
    Compare();
    for (size_t m = 0; m < kMembers; ++m) {
      Table::Locked(device_->table(m), Access::kKeepsRows).MarkSaved();
      Table::Locked(*twins_[m].table).MarkSaved();
    }
  }

  std::mt19937 random_;
  TemporaryDirectory directory_{FastTemporaryRoot()};
  std::deque<InStepTable> twins_;
  std::optional<PlayedDevice> device_;
  std::deque<Batch> coming_;
  bool has_failures_;
  int64_t time_ = 0, saves_ = 0, micro_batches_, micro_batch_ = 0;
};

TEST(StagedTest, RandomProgramsGiveTheBitsOfSwapsInTheStep) {
  const char* given = std::getenv("MXREC_STAGED_PROGRAMS");
  const unsigned programs = given != nullptr ? std::stoi(given) : 32;
  int64_t planned_ahead = 0;
  for (unsigned seed = 0; seed < programs && !HasFailure(); ++seed) {
    SCOPED_TRACE(seed);
    RandomProgram program(seed);
    program.Run(80);
    planned_ahead += program.planned_ahead;
  }
  EXPECT_GT(planned_ahead, 10 * programs);
}

class StagedModeTest : public testing::TestWithParam<Mode> {
 protected:
  // A whole step, after which the planner has done all it can.
  static void Step(PlayedDevice& device, const Group& group) {
    device.Fetch({group});
    device.Update(0, device.lookup(0).update_rows, 1);
    device.planner().WaitUntilIdle();
  }
  static void Expect(PlayedDevice& device, const Group& group) {
    device.Hint({group});
    device.planner().WaitUntilIdle();
  }
  static checkpoint::Held HeldAfter(const TableConfig& config, const std::vector<Group>& steps) {
    InStepTable twin(config);
    for (const Group& group : steps) {
      twin.Fetch(group);
      twin.Update(twin.update_rows, 1);
    }
    return HeldBy(*twin.table);
  }
  static checkpoint::Held Saved(PlayedDevice& device) {
    device.Flush(0);
    return HeldBy(device.table(0));
  }
};

INSTANTIATE_TEST_SUITE_P(Staged, StagedModeTest, testing::Values(Mode::kVictims, Mode::kMirror));

// Each step's victims are the rows of the step before, and come back in the step after.
TEST_P(StagedModeTest, ACacheOfOneStepIsEnoughAndEveryStepIsPlannedAhead) {
  const TableConfig config = StagedConfig("items", 4);
  PlayedDevice device(SpecOf(GetParam()), {EmptyTable(config)});
  std::vector<Group> steps;
  for (int i = 0; i < 300; ++i) steps.push_back(GroupOf(KeyRange(i % 2 * 4, 4)));
  for (const Group& group : steps) Expect(device, group);
  for (const Group& group : steps) {
    Step(device, group);
    std::vector<float> values(3);
    bool found;
    if (GetParam() == Mode::kMirror) device.table(0).Read(&group.keys[0], 1, values.data(), &found);
    Saved(device);
    device.table(0).stats();
  }
  EXPECT_EQ(StatsOf(device.table(0))["planned_ahead"], 300);
  EXPECT_TRUE(Saved(device) == HeldAfter(config, steps));
}

TEST_P(StagedModeTest, APlanLeavesNoTrace) {
  TableConfig config = StagedConfig("items", 6);
  config.access_threshold = 1;
  config.eviction_threshold = 100;
  config.max_increments = 3;
  PlayedDevice device(SpecOf(GetParam()), {EmptyTable(config)});
  Step(device, GroupOf({1, 2, 3, 4}, 10));
  const checkpoint::Held before = Saved(device);
  Table::Locked(device.table(0)).MarkSaved();
  const auto stats = StatsOf(device.table(0));

  Expect(device, GroupOf({1, 5, 6, 7, 8}));
  ASSERT_EQ(device.channel("lookup")->Size(), 1u);
  EXPECT_EQ(StatsOf(device.table(0)), stats);
  EXPECT_TRUE(Saved(device) == before);
  EXPECT_TRUE(HeldBy(device.table(0), Selection::kChanged) == checkpoint::Held());
  EXPECT_FALSE(Table::Locked(device.table(0), Access::kKeepsRows).store().is_touched());
  device.Close();
  EXPECT_EQ(StatsOf(device.table(0)), stats);
}

TEST_P(StagedModeTest, ARestartedInputCostsOneLateStep) {
  PlayedDevice device(SpecOf(GetParam()), {EmptyTable(StagedConfig("items", 4))});
  for (Key key = 1; key < 15; ++key) Expect(device, GroupOf({key}));
  for (Key key = 0; key < 20; ++key) Expect(device, GroupOf({key}));
  for (Key key = 0; key < 20; ++key) Step(device, GroupOf({key}));
  auto stats = StatsOf(device.table(0));
  EXPECT_EQ(stats["planned_late"], 1);
  EXPECT_EQ(stats["keys"], 20);
}

TEST_P(StagedModeTest, AQueueThatIsFullOfStaleHintsRecovers) {
  PlayedDevice device(SpecOf(GetParam()), {EmptyTable(StagedConfig("items", 4))});
  for (Key key = 100; key < 1200; ++key) device.Hint({GroupOf({key})});
  for (Key key = 0; key < 5; ++key) {
    Expect(device, GroupOf({key}));
    Step(device, GroupOf({key}));
  }
  EXPECT_EQ(StatsOf(device.table(0))["planned_late"], 1);
}

TEST_P(StagedModeTest, ARecordIsReadFromSsdOnce) {
  const TemporaryDirectory directory(FastTemporaryRoot());
  TableConfig config = StagedConfig("items", 500);
  config.layout = RecordLayout(128);
  config.layout.AddSlot("slot", 0);
  config.ddr_rows = 100;
  config.ssd_rows = 1 << 20;
  config.ssd_directories = {directory.path()};
  PlayedDevice device(SpecOf(GetParam()), {EmptyTable(config)});
  std::vector<Group> steps;
  for (int i = 0; i < 60; ++i) steps.push_back(GroupOf(KeyRange(i % 30 * 500, 500)));
  for (const Group& group : steps) Expect(device, group);
  for (const Group& group : steps) Step(device, group);
  auto stats = StatsOf(device.table(0));
  EXPECT_EQ(stats["planned_late"], 0);
  EXPECT_GT(stats["ssd_read_ahead_hits"], stats["ssd_hits"] / 2);
  EXPECT_LE(stats["ssd_reads"], stats["ssd_hits"]);
  EXPECT_TRUE(Saved(device) == HeldAfter(config, steps));
}

TEST_P(StagedModeTest, AnErrorChangesNoTableAndThePlannerLivesOn) {
  TableConfig roomy = StagedConfig("roomy", 8), small = StagedConfig("small", 4);
  roomy.access_threshold = 1;
  small.ddr_rows = 5;
  PlayedDevice device(SpecOf(GetParam(), {6, kUnpadded}), {EmptyTable(roomy), EmptyTable(small)});
  device.Fetch({GroupOf({1, 2}), GroupOf({1, 2, 3, 4})});
  const auto first = StatsOf(device.table(0)), second = StatsOf(device.table(1));
  const auto error_of = [&](const std::vector<Group>& batch) {
    device.Hint(batch);
    device.planner().WaitUntilIdle();
    return ErrorOf([&] { device.Fetch(batch); });
  };
  EXPECT_TRUE(Mentions(error_of({GroupOf({7}), GroupOf({5, 6, 7})}), "Table 'small' is full"));
  EXPECT_TRUE(Mentions(error_of({GroupOf({7}), GroupOf(KeyRange(1, 5))}), "this step needs 5"));
  EXPECT_TRUE(Mentions(error_of({GroupOf(KeyRange(1, 7)), GroupOf({1})}), "Raise send_count"));
  EXPECT_EQ(StatsOf(device.table(0)), first);
  EXPECT_EQ(StatsOf(device.table(1)), second);
  device.Fetch({GroupOf({7}), GroupOf({5})});
  EXPECT_EQ(StatsOf(device.table(1))["keys"], 5);
}

TEST_P(StagedModeTest, BadRequestsAreRefused) {
  const auto table = std::make_shared<Table>(StagedConfig("items", 4));
  PlayedDevice device(SpecOf(GetParam()), {table});
  Expect(device, GroupOf({1}));
  EXPECT_TRUE(Mentions(ErrorOf([&] { device.Fetch({GroupOf({1})}); }), "is not initialized"));
  table->Reset();
  const auto numbers = PlayedDevice::Numbers;
  const auto reply = [&](std::vector<channels::Item> request, const char* channel) {
    device.Send("request", std::move(request));
    return ErrorOf([&] { device.Receive(channel); });
  };
  const auto none = numbers({});
  EXPECT_TRUE(Mentions(reply({numbers({1})}, "go"), "needs int64 [4]"));
  EXPECT_TRUE(Mentions(reply({numbers({9, 0, 0, 0})}, "go"), "no request number 9"));
  EXPECT_TRUE(Mentions(reply({numbers({kBegin, 0, 0, 0})}, "go"), "needs 5"));
  EXPECT_TRUE(reply({numbers({kBegin, 0, 0, 0}), numbers({0}), none, none, none}, "go"));
  EXPECT_TRUE(Mentions(reply({numbers({kSwapped, 0, 0, 0})}, "ack"), "refused a step"));
  EXPECT_TRUE(Mentions(reply({numbers({kUpdated, 1, 0, 0}), none}, "ack"), "keeps no mirror"));
  Step(device, GroupOf({1}));
  EXPECT_EQ(StatsOf(*table)["keys"], 1);
}

TEST_P(StagedModeTest, AStalledDeviceIsATimedError) {
  PlannerSpec spec = SpecOf(GetParam());
  spec.timeout = channels::Timeout(20);
  PlayedDevice device(spec, {EmptyTable(StagedConfig("items", 4))});
  device.Ask({GroupOf({1})});
  device.TakeGo();
  device.TakeLookup();
  device.SaySwapped();
  if (GetParam() == Mode::kMirror) {
    device.TakeAck();
    device.Send("request", {PlayedDevice::Numbers({kUpdated, 0, 1, 0}),
                            channels::Item::Of(std::vector<int32_t>{0})});
  }
  const std::optional<Error> error = ErrorOf([&] { device.TakeAck(); });
  ASSERT_TRUE(Mentions(error, "The device has stalled"));
  EXPECT_EQ(error->code(), Code::kDeadlineExceeded);
  Step(device, GroupOf({1}));
}

TEST_P(StagedModeTest, ARestoreDuringAStepFailsThatStep) {
  const TableConfig config = StagedConfig("items", 2);
  PlayedDevice device(SpecOf(GetParam()), {EmptyTable(config)});
  Step(device, GroupOf({1, 2}));
  device.Ask({GroupOf({3, 4})});
  device.TakeGo();
  device.table(0).Reset();
  const auto rest = [&] {
    device.Swap();
    device.Update(0, device.lookup(0).update_rows, 1);
  };
  EXPECT_TRUE(Mentions(ErrorOf(rest), "refused a step"));
  Step(device, GroupOf({2, 3}));
  EXPECT_TRUE(Saved(device) == HeldAfter(config, {GroupOf({2, 3})}));
}

TEST_P(StagedModeTest, TwoPlannersShareATable) {
  const TableConfig config = StagedConfig("items", 3);
  PlayedDevice first(SpecOf(GetParam()), {EmptyTable(config)});
  PlayedDevice second(SpecOf(GetParam()), {first.shared_table(0)});
  std::mt19937 random(1);
  std::vector<Group> steps;
  for (int i = 0; i < 60; ++i) steps.push_back(GroupOf(SomeKeys(random, 3, 8)));
  for (const Group& group : steps) first.Hint({group});
  for (const Group& group : steps) {
    const bool is_second = random() % 3 == 0;
    Step(is_second ? second : first, group);
    const PlayedDevice& from = is_second ? second : first;
    (is_second ? first : second).CopyCachesOf(from);
  }
  EXPECT_TRUE(Saved(first) == HeldAfter(config, steps));
}

TEST_P(StagedModeTest, OtherThreadsMayHintAndReadAtAnyTime) {
  PlannerSpec spec = SpecOf(GetParam());
  spec.writes_through = true;
  TableConfig config = StagedConfig("items", 16);
  config.access_threshold = 2;
  PlayedDevice device(spec, {EmptyTable(config)});
  std::mt19937 random(2);
  std::vector<Group> steps;
  for (int i = 0; i < 300; ++i) steps.push_back(GroupOf(SomeKeys(random, 16, 64)));
  std::atomic<bool> is_done{false};
  std::thread pipeline([&] {
    for (const Group& group : steps) device.Hint({group});
  });
  std::thread reader([&] {
    for (; !is_done; std::this_thread::sleep_for(std::chrono::microseconds(100))) {
      HeldBy(device.table(0));
      device.table(0).stats();
    }
  });
  for (const Group& group : steps) {
    device.Fetch({group});
    device.Update(0, device.lookup(0).update_rows, 1);
  }
  is_done = true;
  pipeline.join();
  reader.join();
  EXPECT_TRUE(Saved(device) == HeldAfter(config, steps));
}

// On a card nothing drops a reply that its run did not wait for.
TEST(StagedTest, AStaleGoCostsOneStep) {
  const TableConfig config = StagedConfig("items", 2);
  PlayedDevice device(SpecOf(Mode::kMirror), {EmptyTable(config)});
  InStepTable twin(config);
  const auto step = [&](const Group& group) {
    device.Fetch({group});
    twin.Fetch(group);
    EXPECT_EQ(device.Values(0, 2), twin.values);
    device.Update(0, device.lookup(0).update_rows, 1);
    twin.Update(twin.update_rows, 1);
  };
  step(GroupOf({1, 2}));
  device.Ask({GroupOf({3, 4})});
  device.TakeGo();  // As the next run would, before the planner has its request.
  device.TakeLookup();
  device.TakeIncoming(0);
  device.Ask({GroupOf({1, 2})});
  device.SaySwapped();
  EXPECT_TRUE(Mentions(ErrorOf([&] { device.TakeAck(); }), "an earlier run was cancelled"));
  EXPECT_EQ(device.channel("go")->Size(), 0u);
  step(GroupOf({1, 2}));
}

TEST(StagedTest, ARehearsalIsUndoneWhereTheEpochsStartAgain) {
  CachePolicy rehearsed(8, true), plain(8, true);
  std::mt19937 random(3);
  for (int step = 0; step < 9000; ++step) {
    std::vector<int32_t> used = {static_cast<int32_t>(random() % 8)}, taken(3), expected(3);
    if (step < 3) used.clear();
    for (const bool keeps : {false, true}) {
      rehearsed.BeginRehearsal();
      rehearsed.BeginStep();
      rehearsed.Touch(used.data(), used.size());
      rehearsed.Take(keeps ? 3 : 2, taken.data());
      rehearsed.EndRehearsal(keeps);
      ASSERT_TRUE(keeps || rehearsed.available() == plain.available()) << step;
    }
    plain.BeginStep();
    plain.Touch(used.data(), used.size());
    plain.Take(3, expected.data());
    ASSERT_EQ(taken, expected) << step;
  }
}

TEST(StagedTest, ASpecIsReadStrictly) {
  const std::string text =
      "version=1\nprefix=p\nmode=mirror\nsizes=8 -1 -2\ntransport=process\nshared_memory=0\n"
      "device=3\ntimeout_ms=5\nwrites_through=0\n";
  EXPECT_EQ(ParsePlannerSpec(text).sizes, (std::vector<int64_t>{8, -1, -2}));
  for (const char* line : {"version=2", "mode=both", "sizes=-3", "device=1x", "colour=red", "?"}) {
    EXPECT_TRUE(Mentions(ErrorOf([&] { ParsePlannerSpec(text + line); }), "not valid")) << line;
  }
}

}  // namespace
}  // namespace mxrec::staged
