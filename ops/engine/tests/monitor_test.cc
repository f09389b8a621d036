#include <gtest/gtest.h>

#include <cmath>
#include <limits>
#include <thread>

#include "engine/base/error.h"
#include "engine/base/stages.h"
#include "engine/math/magnitude.h"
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

TEST(Guard, TakesEventsFromManyThreadsAndRefusesSavesUntilCleared) {
  const auto guard = Guard::Make(kRule);
  guard->CheckMaySave();
  std::vector<std::thread> threads;
  for (int i = 0; i < 4; ++i) {
    threads.emplace_back([id = guard->id(), channel = guard->AddChannel("w")] {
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
