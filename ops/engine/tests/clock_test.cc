#include "engine/table/clock.h"

#include <gtest/gtest.h>

#include <vector>

namespace mxrec {
namespace {

constexpr int64_t kDay = 86400, kDate = 1'700'000'000;

int64_t ClockAfter(const std::vector<int64_t>& times, int64_t eviction_threshold = 30 * kDay) {
  Clock clock("t", eviction_threshold);
  for (int64_t time : times) clock.Advance(time);
  return clock.now();
}

TEST(Clock, TakesPausesAndLogicalTime) {
  for (const int64_t unit : {1, 1000, 1'000'000, 1'000'000'000}) {
    const int64_t later = (kDate + 300 * kDay) * unit;
    EXPECT_EQ(ClockAfter({kDate * unit, later, kDate * unit}, 60), later);
  }
  EXPECT_EQ(ClockAfter({kDate / 2, kDate}), kDate);
  EXPECT_EQ(ClockAfter({0, 1, 5'000'000, -3}, 3), 5'000'000);
  EXPECT_EQ(ClockAfter({1, 5'000'000'000}, 1'000'000'000), 5'000'000'000);
}

TEST(Clock, IgnoresOtherUnitsAndRubbish) {
  for (const int64_t bad : {kDate * 1000, INT64_MAX, INT64_MIN + 1, 99'999'999'999, 0L, 1L}) {
    EXPECT_EQ(ClockAfter({kDate, kDate, bad, kDate + 1, bad}), kDate + 1) << bad;
  }
  EXPECT_EQ(ClockAfter({5, kDate, 6}, 3), 6);
}

TEST(Clock, GivesWayToTheData) {
  EXPECT_EQ(ClockAfter({kDate * 1000, kDate}), kDate);
  std::vector<int64_t> times(20, kDate * 1000);
  times.resize(30, kDate);
  EXPECT_EQ(ClockAfter(times), kDate);
  times.resize(1029, kDate * 1000);
  EXPECT_EQ(ClockAfter(times), kDate);
  times.push_back(kDate * 1000);
  EXPECT_EQ(ClockAfter(times), kDate * 1000);
  EXPECT_EQ(ClockAfter({0, 0, kDate}), kDate);
  EXPECT_EQ(ClockAfter({0, kDate, 1}, 3), 1);
  times.assign(11, kDate);
  times[0] = 7;
  EXPECT_EQ(ClockAfter(times), kDate);
}

TEST(Clock, ABatchHasTheTimeOfItsLatestPlausibleExample) {
  const auto of = [](std::vector<int64_t> times) { return TimeOf(times.data(), times.size()); };
  EXPECT_EQ(of({}), kNoTime);
  EXPECT_EQ(of({kDate, kDate * 1000, kDate + 5}), kDate + 5);
  EXPECT_EQ(of({kDate * 1000, kDate}), kDate);
  EXPECT_EQ(of({0, 0, kNoTime, kDate}), kDate);
  EXPECT_EQ(of({kDate / 2, kDate / 2, kDate}), kDate);
}

}  // namespace
}  // namespace mxrec
