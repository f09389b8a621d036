#include <gtest/gtest.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cmath>
#include <future>
#include <limits>
#include <thread>

#include "engine/base/error.h"
#include "engine/base/stages.h"
#include "engine/math/magnitude.h"
#include "engine/monitor/checker.h"
#include "engine/monitor/guard.h"

namespace mxrec {
namespace {

constexpr float kInfinity = std::numeric_limits<float>::infinity();
constexpr SpikeRule kRule{0.99, 10, 1e6, 1e6, 100};

TEST(LargestMagnitude, SeesEveryPlaceOfEveryLength) {
  EXPECT_EQ(LargestMagnitude(nullptr, 0), 0);
  for (size_t n = 1; n < 100; ++n) {
    for (size_t place = 0; place < n; ++place) {
      std::vector<float> values(n, 1.5f);
      values[place] = -2;
      ASSERT_EQ(LargestMagnitude(values.data(), n), 2);
      values[n - 1 - place] = -kInfinity;
      ASSERT_EQ(LargestMagnitude(values.data(), n), kInfinity);
      values[place] = -std::nanf("");
      ASSERT_TRUE(std::isnan(LargestMagnitude(values.data(), n)));
    }
  }
}

TEST(Checker, ChecksEverySampleInOrderOnAnotherThreadWhileOthersDrainAndStopIt) {
  constexpr int kSamples = 3 * Checker::kCapacity;
  std::atomic<int> checked[3] = {};
  std::thread::id senders[3];
  Checker checker([&](const Checker::Sample& sample) {
    EXPECT_NE(std::this_thread::get_id(), senders[sample.channel]);
    EXPECT_EQ(sample.value, checked[sample.channel]++);
  });
  std::vector<std::thread> threads;
  for (int channel = 0; channel < 3; ++channel) {
    threads.emplace_back([&, channel] {
      senders[channel] = std::this_thread::get_id();
      for (int i = 0; i < kSamples; ++i) {
        checker.Add({channel, static_cast<double>(i)});
        if (i % 512 != 511) continue;
        channel == 0 ? checker.Stop() : checker.Drain();
        ASSERT_EQ(checked[channel], i + 1);
      }
    });
  }
  for (std::thread& thread : threads) thread.join();
}

TEST(Checker, HoldsUpASenderOnlyWhenTheQueueIsFull) {
  std::promise<void> began, may_go_on;
  size_t checked = 0;
  Checker checker([&](const Checker::Sample&) {
    if (checked++ > 0) return;
    began.set_value();
    may_go_on.get_future().wait();
  });
  checker.Add({});
  began.get_future().wait();
  for (size_t i = 0; i < Checker::kCapacity; ++i) checker.Add({});
  auto one_more = std::async(std::launch::async, [&] { checker.Add({}); });
  EXPECT_EQ(one_more.wait_for(std::chrono::milliseconds(20)), std::future_status::timeout);
  may_go_on.set_value();
  one_more.get();
  checker.Drain();
  EXPECT_EQ(checked, Checker::kCapacity + 2);
}

TEST(Checker, AForkedChildDoesNotWaitForItsParentsThread) {
  auto checker = std::make_unique<Checker>([](const Checker::Sample&) {});
  for (int i = 0; i < 3; ++i) checker->Add({});
  checker->Drain();
  checker->Add({});  // Too few to wake the thread.
  const pid_t child = fork();
  if (child == 0) {
    alarm(60);
    checker->Drain();
    checker.reset();
    _exit(0);
  }
  int status = -1;
  waitpid(child, &status, 0);
  EXPECT_EQ(status, 0);
}

TEST(Guard, ChecksWhatIsQueuedBeforeASaveAndBeforeItClears) {
  const auto guard = Guard::Make(kRule);
  const int64_t channel = guard->AddChannel(Guard::Kind::kChecksum, "product");
  const auto queue_a_fault = [&] {
    for (int i = 0; i < 10; ++i) guard->Observe(channel, 1);
    guard->CheckMaySave();
    guard->Observe(channel, 1.5);  // Too few to wake the thread.
  };
  queue_a_fault();
  EXPECT_THROW(guard->CheckMaySave(), Error);
  guard->Clear();
  queue_a_fault();
  guard->Clear();
  EXPECT_NO_THROW(guard->CheckMaySave());
  EXPECT_EQ(guard->TakeEvents(), std::vector<Guard::Event>(2, {channel, 1.5}));
}

TEST(Guard, TakesEventsFromManyThreadsAndRefusesSavesUntilCleared) {
  const auto guard = Guard::Make(kRule);
  guard->CheckMaySave();
  std::vector<std::thread> threads;
  for (int i = 0; i < 4; ++i) {
    threads.emplace_back(
        [id = guard->id(), channel = guard->AddChannel(Guard::Kind::kGradient, "w")] {
          for (int step = 1; step <= 100; ++step)
            Guard::Find(id)->Observe(channel, step % 20 ? 1 : 1e7);
        });
  }
  for (std::thread& thread : threads) thread.join();
  EXPECT_EQ(guard->TakeEvents().size(), 20u);
  EXPECT_TRUE(guard->TakeEvents().empty());
  EXPECT_THROW(guard->CheckMaySave(), Error);
  guard->Protect(7);
  EXPECT_THROW(Guard::CheckMaySave(7), Error);
  EXPECT_NO_THROW(Guard::CheckMaySave(8));
  EXPECT_THROW(guard->Observe(4, 1), Error);
  guard->Clear();
  guard->Observe(0, 1e7);
  EXPECT_NO_THROW(guard->CheckMaySave());
}

TEST(Guard, CannotBeFoundOnceDropped) {
  const int64_t id = Guard::Make(kRule)->id();
  EXPECT_EQ(Guard::Find(id), nullptr);
}

TEST(SpanReader, EachSeesItsOwnTimeAndTheNewestOfTooMany) {
  SpanReader early;
  RecordStage(Stage::kSwap, Now(), 7);
  SpanReader late;
  std::thread([] { StageTimer timer(Stage::kUpdate); }).join();
  const std::vector<Span> both = early.Take();
  ASSERT_EQ(both.size(), 2u);
  EXPECT_EQ(both[0].detail, 7);
  EXPECT_NE(both[0].thread, both[1].thread);
  EXPECT_EQ(late.Take().size(), 1u);

  for (uint64_t i = 0; i < SpanReader::kLoggedSpans + 5; ++i) RecordStage(Stage::kWait, Now(), i);
  const std::vector<Span> newest = late.Take();
  ASSERT_EQ(newest.size(), SpanReader::kLoggedSpans);
  EXPECT_EQ(newest.front().detail, 5);
}

}  // namespace
}  // namespace mxrec
