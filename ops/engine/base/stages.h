#pragma once

#include <array>
#include <chrono>
#include <cstdint>

namespace mxrec {

enum class Stage { kPrepare, kAcquire, kSwap, kGather, kExpand, kSum, kUpdate, kRead };

constexpr std::array<const char*, 8> kStageNames = {"prepare", "acquire", "swap",   "gather",
                                                    "expand",  "sum",     "update", "evaluate"};

// Adds the time that it lives to the process's total for a stage.
class StageTimer {
 public:
  explicit StageTimer(Stage stage) : stage_(stage), start_(std::chrono::steady_clock::now()) {}
  StageTimer(const StageTimer&) = delete;
  StageTimer& operator=(const StageTimer&) = delete;
  ~StageTimer();

 private:
  Stage stage_;
  std::chrono::steady_clock::time_point start_;
};

int64_t StageNanoseconds(Stage stage);

}  // namespace mxrec
