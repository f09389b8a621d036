#include <deque>
#include <thread>

#include "engine/tests/lazy_network.h"
#include "engine/tests/played_device.h"

namespace mxrec::staged {
namespace {

// Three ranks with one table. One thread plays all their devices, and another their Python.
class StagedRanksTest : public testing::TestWithParam<bool> {
 protected:
  static constexpr int kRanks = 3;
  static constexpr int64_t kMostKeys = 200, kPadTo = 120;  // Large enough for a rendezvous.
  using Batch = std::vector<Group>;                        // By rank.

  StagedRanksTest() {
    TableConfig config = StagedConfig("items", 300);
    config.access_threshold = 2;
    config.eviction_threshold = 1000;
    config.ddr_rows = 500;
    PlannerSpec spec = SpecOf(is_static() ? Mode::kMirror : Mode::kVictims,
                              {is_static() ? kRanks * kPadTo : kUnpadded});
    spec.peers = {"keys", {is_static() ? kMostKeys : kUnpadded}, {is_static() ? kPadTo : 0}};
    for (int rank = 0; rank < kRanks; ++rank) {
      exchanges_.emplace_back(std::make_unique<LazyNetwork>(fabric_, rank), rank, kRanks);
      devices_.emplace_back(spec, std::vector{EmptyTable(config)}, &exchanges_.back());
      twins_.emplace_back(config);
    }
    python_ = std::thread([this] {
      for (; !is_done_; std::this_thread::sleep_for(std::chrono::microseconds(200))) {
        for (Exchanges& exchanges : exchanges_) exchanges.Poll();
        std::lock_guard lock(judging_);
        if (!is_judging_) continue;
        for (const auto& wait : SlowWait::All()) wait->End(verdict_);
      }
    });
  }
  ~StagedRanksTest() override {
    is_done_ = true;
    python_.join();
  }

  bool is_static() const { return GetParam(); }

  Batch NewBatch(size_t most = kMostKeys) {
    Batch batch;
    for (int rank = 0; rank < kRanks; ++rank) {
      std::vector<Key> keys = KeyRange(-1, 700);
      std::shuffle(keys.begin(), keys.end(), random_);
      keys.resize(random_() % 8 == 0 ? 0 : 1 + random_() % most);
      batch.push_back(GroupOf(keys, ++time_));
    }
    return batch;
  }

  void Hint(const Batch& batch) {
    for (int rank = 0; rank < kRanks; ++rank) devices_[rank].Hint({batch[rank]});
  }
  void AwaitPlans() {
    for (PlayedDevice& device : devices_) {
      while (device.channel("lookup")->Size() == 0) std::this_thread::yield();
    }
  }

  std::vector<int32_t> Split(int rank, int index) {
    const channels::Item& item = devices_[rank].rest_of_lookup().at(index);
    return {item.data<int32_t>(), item.data<int32_t>() + item.size()};
  }

  // Each key gets its row as an all-to-all would bring it, which must be its owner's twin's.
  void Step(const Batch& batch) {
    enum { kSent, kReceived, kInverse, kPlaces };
    for (int rank = 0; rank < kRanks; ++rank) devices_[rank].Ask({batch[rank]});
    for (PlayedDevice& device : devices_) device.TakeGo();
    for (PlayedDevice& device : devices_) device.Swap();
    std::map<Key, std::vector<float>> expected = {{kNoKey, std::vector<float>(3)}};
    std::vector<std::vector<std::vector<float>>> arrived(kRanks);
    for (int owner = 0; owner < kRanks; ++owner) {
      const Group owned = OwnedBy(owner, batch);
      twins_[owner].Fetch(owned);
      for (size_t i = 0; i < owned.keys.size(); ++i) {
        expected[owned.keys[i]].assign(&twins_[owner].values[3 * i],
                                       &twins_[owner].values[3 * i] + 3);
      }
      PlayedDevice& device = devices_[owner];
      const std::vector<float> values = device.Values(0, device.lookup(0).rows.size());
      const std::vector<int32_t> inverse = Split(owner, kInverse);
      for (int rank = 0, next = 0; rank < kRanks; ++rank) {
        const int32_t count = Split(owner, kReceived)[rank];
        ASSERT_EQ(count, is_static() ? kPadTo : Split(rank, kSent)[owner]);
        for (const int end = next + count; next < end; ++next) {
          const float* row = &values.at(3 * inverse.at(next));
          arrived[rank].emplace_back(row, row + 3);
        }
      }
      device.Update(0, device.lookup(0).update_rows, 1);
      twins_[owner].Update(twins_[owner].update_rows, 1);
    }
    for (int rank = 0; rank < kRanks; ++rank) {
      const std::vector<Key>& keys = batch[rank].keys;
      const std::vector<int32_t> places = Split(rank, kPlaces);
      ASSERT_EQ(places.size(), is_static() ? kMostKeys : keys.size());
      for (size_t i = 0; i < places.size(); ++i) {
        const Key key = i < keys.size() ? keys[i] : kNoKey;
        if (key == kNoKey && places[i] < 0) continue;
        ASSERT_EQ(arrived[rank].at(places[i]), expected.at(key));
      }
    }
  }

  static Group OwnedBy(uint32_t owner, const Batch& batch) {
    std::map<Key, int32_t> counts;
    Group owned;
    for (const Group& group : batch) {
      owned.time = std::max(owned.time, group.time);
      for (const Key key : group.keys) {
        if (key != kNoKey && OwnerOf(key, kRanks) == owner) ++counts[key];
      }
    }
    for (const auto& [key, count] : counts) {
      owned.keys.push_back(key);
      owned.counts.push_back(count);
    }
    return owned;
  }

  // Rank 0's run ends before its step, and the others' fail with `verdict`, or else just end.
  void StepWithoutRankZero(const Batch& batch, std::optional<std::string> verdict) {
    exchanges_[0].Withdraw("keys", !verdict);
    Judge(true, verdict);
    for (int rank = 1; rank < kRanks; ++rank) devices_[rank].Ask({batch[rank]});
    for (int rank = 1; rank < kRanks; ++rank) {
      if (verdict) {
        EXPECT_TRUE(Mentions(ErrorOf([&] { devices_[rank].TakeGo(); }), *verdict));
      } else {
        EXPECT_THROW(devices_[rank].TakeGo(), InputEnded);
      }
    }
    Judge(false, std::nullopt);
  }
  void Judge(bool is_judging, std::optional<std::string> verdict) {
    std::lock_guard lock(judging_);
    is_judging_ = is_judging;
    verdict_ = std::move(verdict);
  }

  void ExpectTheTwinsContents() {
    for (int rank = 0; rank < kRanks; ++rank) {
      devices_[rank].Flush(0);
      EXPECT_TRUE(HeldBy(devices_[rank].table(0)) == HeldBy(*twins_[rank].table)) << rank;
    }
  }

  std::mt19937 random_{1};
  int64_t time_ = 0;
  Fabric fabric_;
  std::deque<Exchanges> exchanges_;
  std::deque<PlayedDevice> devices_;
  std::deque<InStepTable> twins_;
  std::atomic<bool> is_done_{false};
  std::mutex judging_;
  bool is_judging_ = false;
  std::optional<std::string> verdict_;
  std::thread python_;
};

INSTANTIATE_TEST_SUITE_P(Staged, StagedRanksTest, testing::Bool());

TEST_P(StagedRanksTest, AStepWhoseGuessesHoldWaitsForOneExchange) {
  Step(NewBatch());
  for (int i = 0; i < 10; ++i) {
    const Batch batch = NewBatch();
    Hint(batch);
    AwaitPlans();
    const int64_t before = exchanges_[0].totals().exchanges;
    Step(batch);
    EXPECT_EQ(exchanges_[0].totals().exchanges, before + 1);
  }
  for (PlayedDevice& device : devices_) EXPECT_EQ(StatsOf(device.table(0))["planned_ahead"], 10);
  ExpectTheTwinsContents();
}

TEST_P(StagedRanksTest, RanksStayInStepWhateverHappensToTheirGuesses) {
  for (int i = 0; i < 120 && !HasFailure(); ++i) {
    SCOPED_TRACE(i);
    const Batch batch = NewBatch();
    for (int rank = 0; rank < kRanks; ++rank) {
      if (random_() % 10 == 0) devices_[rank].Hint({NewBatch()[0]});
      if (random_() % 10 != 0) devices_[rank].Hint({batch[rank]});
      if (random_() % 2 == 0) devices_[rank].planner().WaitUntilIdle();
    }
    const int rank = random_() % kRanks;
    switch (random_() % 16) {
      case 0:
        StepWithoutRankZero(batch, std::nullopt);
        break;
      case 1:
        StepWithoutRankZero(batch, "The step failed on rank 0.");
        continue;
      case 2:
        for (Exchanges& exchanges : exchanges_) exchanges.Restart();
        break;
      case 3:
        devices_[rank].Reopen();
        break;
      case 4:
        Table::Locked{devices_[rank].table(0)};
        break;
    }
    Step(batch);
  }
  ExpectTheTwinsContents();
}

TEST_P(StagedRanksTest, AnErrorOnOneRankFailsTheStepOnAll) {
  Step(NewBatch());
  const auto expect_error = [&](const Batch& batch, int culprit, const std::string& cause) {
    Hint(batch);
    for (int rank = 0; rank < kRanks; ++rank) devices_[rank].Ask({batch[rank]});
    for (int rank = 0; rank < kRanks; ++rank) {
      const std::optional<Error> error = ErrorOf([&] { devices_[rank].TakeGo(); });
      EXPECT_TRUE(Mentions(error, cause)) << rank;
      EXPECT_EQ(Mentions(error, "failed on rank " + std::to_string(culprit)), rank != culprit);
    }
    ExpectTheTwinsContents();
    Step(NewBatch());
  };
  Batch batch(kRanks);
  for (Key key = 1000; batch[2].keys.size() < 110; ++key) {
    Group& group = batch[batch[0].keys.size() < 110 ? 0 : batch[1].keys.size() < 110 ? 1 : 2];
    if (OwnerOf(key, kRanks) != 1) continue;
    group.keys.push_back(key);
    group.counts.push_back(2);
  }
  expect_error(batch, 1, "this step needs 330");
  if (!is_static()) return;
  batch[2].keys.insert(batch[2].keys.end(), batch[1].keys.begin(), batch[1].keys.begin() + 20);
  batch[2].counts.resize(130);
  expect_error(batch, 2, "send_count allows 120");
}

TEST_P(StagedRanksTest, APlannerThatWaitsForPeersCanBeClosed) {
  devices_[0].Ask({GroupOf({1})});
  while (SlowWait::All().empty()) std::this_thread::yield();
  const auto go = devices_[0].channel("go");
  devices_[0].Close();
  EXPECT_EQ(go->Receive({})->text, "The session was closed during a step.");
}

}  // namespace
}  // namespace mxrec::staged
