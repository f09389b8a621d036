#pragma once

#include <cstddef>
#include <cstdint>
#include <string>

#include "engine/table/rows.h"

namespace mxrec {

// Whether no pause explains the way from `earlier` to `later`: they are over 10^8 apart, and
// `later` is a hundred times as large, or takes a date of the past to one that is over a year from
// now. That is what a timestamp in another unit looks like, or a field that holds no time.
bool IsImplausible(int64_t earlier, int64_t later);

// A batch's time: the largest of its timestamps that is plausible beside their median, or kNoTime.
// It warns of the others.
int64_t TimeOf(const int64_t* times, size_t n);

// A table's clock: the largest plausible time seen. Not thread-safe.
//
// Implausible times that keep coming show that it is the clock that is wrong, and it then restarts
// from them.
class Clock {
 public:
  enum class Move { kOrdinary, kRestarted };

  // A step of up to ten times `eviction_threshold` is always plausible.
  Clock(std::string table, int64_t eviction_threshold);

  int64_t now() const { return now_; }
  int64_t ignored() const { return ignored_; }
  // Whether the last time seen was so much earlier that the clock may be about to restart.
  bool is_in_doubt() const { return rival_steps_ < 0; }
  bool IsJump(int64_t earlier, int64_t later) const;

  // Once for each batch. `time` may be kNoTime.
  Move Advance(int64_t time);

  void Restore(int64_t time);
  void AddTo(TableState* state) const;
  void Load(const TableState& state);

 private:
  std::string table_;
  int64_t eviction_threshold_;
  int64_t now_ = kNoTime;
  int64_t agreeing_steps_ = 0;  // Counted only as far as it matters.
  int64_t rival_steps_ = 0;     // In a row. Negative for times that are too early.
  int64_t ignored_ = 0;
};

}  // namespace mxrec
