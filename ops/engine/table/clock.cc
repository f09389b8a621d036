#include "engine/table/clock.h"

#include <algorithm>
#include <atomic>
#include <ctime>
#include <utility>
#include <vector>

#include "engine/base/warning.h"

namespace mxrec {
namespace {

constexpr int64_t kLongestPause = 100'000'000;  // In seconds, over three years.
constexpr int64_t kYear = 366 * 86400;
constexpr int64_t kEarliestDate = 500'000'000;  // 1985.
// How many steps in a row it takes to overrule a clock, and to take one that tells a date forward.
constexpr int64_t kStepsToOverrule = 10;
constexpr int64_t kStepsToOverruleADate = 1000;

uint64_t Distance(int64_t earlier, int64_t later) {
  return later > earlier ? static_cast<uint64_t>(later) - static_cast<uint64_t>(earlier) : 0;
}

// For seconds, milliseconds, microseconds or nanoseconds since 1970.
bool LeavesThePresent(int64_t earlier, int64_t later) {
  const int64_t soon = std::time(nullptr) + kYear;
  for (; earlier >= kEarliestDate; earlier /= 1000, later /= 1000) {
    if (earlier <= soon) return later > soon && later - earlier > kLongestPause;
  }
  return false;
}

// A clock that tells no date can make such a move by a real pause, or by a change of unit.
bool IsSuspect(int64_t earlier, int64_t later, int64_t eviction_threshold) {
  return eviction_threshold > 0 && earlier > eviction_threshold && later / 50 >= earlier;
}

// The 1st, the 10th, the 100th and so on.
bool IsWorthAWarning(int64_t count) {
  while (count % 10 == 0) count /= 10;
  return count == 1;
}

}  // namespace

bool IsImplausible(int64_t earlier, int64_t later) {
  return Distance(earlier, later) > kLongestPause &&
         (later / 100 >= earlier || LeavesThePresent(earlier, later));
}

int64_t TimeOf(const int64_t* times, size_t n) {
  if (n == 0) return kNoTime;
  const auto [least, largest] = std::minmax_element(times, times + n);
  if (Distance(*least, *largest) <= kLongestPause) return *largest;
  // Zero and less often stand for a time that is missing.
  std::vector<int64_t> known;
  std::copy_if(times, times + n, std::back_inserter(known), [](int64_t time) { return time > 0; });
  if (known.empty()) return *largest;
  const auto middle = known.begin() + (known.size() - 1) / 2;
  std::nth_element(known.begin(), middle, known.end());
  int64_t best = *middle;
  for (int64_t time : known) {
    if (time > best && !IsImplausible(*middle, time)) best = time;
  }
  static std::atomic<int64_t> batches{0};
  if (best != *largest) {
    if (const int64_t count = ++batches; IsWorthAWarning(count)) {
      Warn("The timestamp ", *largest, " is ignored: others of its step are near ", *middle,
           ". Give all timestamps one unit. Steps with such a timestamp so far: ", count, ".");
    }
  }
  return best;
}

Clock::Clock(std::string table, int64_t eviction_threshold)
    : table_(std::move(table)), eviction_threshold_(std::max<int64_t>(eviction_threshold, 0)) {}

bool Clock::IsJump(int64_t earlier, int64_t later) const {
  return Distance(earlier, later) / 10 > static_cast<uint64_t>(eviction_threshold_) &&
         IsImplausible(earlier, later);
}

Clock::Move Clock::Advance(int64_t time) {
  if (time == kNoTime) return Move::kOrdinary;
  const bool is_late = now_ != kNoTime && IsJump(now_, time);
  const bool is_early = now_ != kNoTime && time > 0 && IsJump(time, now_);
  if (!is_late && !is_early) {
    if (IsSuspect(now_, time, eviction_threshold_)) {
      Warn("Table '", table_, "' takes the timestamp ", time, " for a long pause after ", now_,
           ", so all its keys are due for eviction. If that is another unit, nothing is evicted "
           "after that: give all timestamps one unit, and resume from an earlier checkpoint.");
    }
    now_ = std::max(now_, time);
    if (IsJump(time, now_)) return Move::kOrdinary;  // A missing time says nothing of the clock.
    agreeing_steps_ = std::min(agreeing_steps_ + 1, kStepsToOverrule);
    rival_steps_ = 0;
    return Move::kOrdinary;
  }
  rival_steps_ =
      is_late ? std::max<int64_t>(rival_steps_, 0) + 1 : std::min<int64_t>(rival_steps_, 0) - 1;
  const int64_t needed = is_early    ? agreeing_steps_
                         : now_ <= 0 ? 1  // It has only seen times that may be missing ones.
                         : now_ >= kEarliestDate ? kStepsToOverruleADate
                                                 : kStepsToOverrule;
  if (std::abs(rival_steps_) < needed) {
    if (IsWorthAWarning(++ignored_)) {
      Warn("Table '", table_, "' ignores the timestamp ", time, ": its clock is at ", now_,
           ". Give all timestamps one unit. Steps with such a timestamp so far: ", ignored_, ".");
    }
    return Move::kOrdinary;
  }
  Warn("Table '", table_, "' restarts its clock at the timestamp ", time, ", as ", now_,
       " does not fit the data. The keys that the old clock stamped count as seen now. Give all "
       "timestamps one unit.");
  now_ = time;
  agreeing_steps_ = 1;
  rival_steps_ = 0;
  return Move::kRestarted;
}

void Clock::Restore(int64_t time) { now_ = std::max(now_, time); }

void Clock::AddTo(TableState* state) const {
  if (agreeing_steps_ != 0) (*state)["clock_steps"] = agreeing_steps_;
  if (rival_steps_ != 0) (*state)["rival_steps"] = rival_steps_;
}

void Clock::Load(const TableState& state) {
  agreeing_steps_ = std::clamp<int64_t>(ValueIn(state, "clock_steps", 0), 0, kStepsToOverrule);
  rival_steps_ =
      std::clamp(ValueIn(state, "rival_steps", 0), -kStepsToOverrule, kStepsToOverruleADate);
}

}  // namespace mxrec
