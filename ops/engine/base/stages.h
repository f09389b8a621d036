#pragma once

#include <array>
#include <cstdint>
#include <vector>

namespace mxrec {

enum class Stage {
  kPrepare,
  kAcquire,
  kSwap,
  kGather,
  kExpand,
  kSum,
  kUpdate,
  kRead,  // Of rows, by an evaluation lookup.
  kExchange,
  kSource,  // Of a batch, from the user's dataset.
  kCut,
  kWait,
  kPlanner,  // A staged step waits for its go.
  kPlan,     // The planner works ahead of a step.
};

constexpr std::array<const char*, 14> kStageNames = {
    "prepare",  "acquire",  "swap", "gather", "expand", "sum",     "update",
    "evaluate", "exchange", "read", "cut",    "wait",   "planner", "plan"};

// One run of one stage. Times are those of `Now`.
struct Span {
  int64_t stage;
  int64_t thread;
  int64_t start;
  int64_t end;
  int64_t detail;  // kPrepare: 1 if it ran ahead of the step. kWait: the batches that were ready.
                   // kPlanner: 1 if the step was planned late.
};

// Nanoseconds on the monotonic clock, which Python's time.monotonic_ns reads too.
int64_t Now();

// Adds the time since `start` to the process's total for a stage, and logs the span if any
// SpanReader lives. Any thread may call it.
void RecordStage(Stage stage, int64_t start, int64_t detail = 0);
int64_t StageNanoseconds(Stage stage);

// Records the time that it lives.
class StageTimer {
 public:
  explicit StageTimer(Stage stage, int64_t detail = 0)
      : stage_(stage), detail_(detail), start_(Now()) {}
  StageTimer(const StageTimer&) = delete;
  StageTimer& operator=(const StageTimer&) = delete;
  ~StageTimer() { RecordStage(stage_, start_, detail_); }

 private:
  Stage stage_;
  int64_t detail_;
  int64_t start_;
};

// Each reader sees every span that ends while it lives, unless it falls kLoggedSpans behind.
class SpanReader {
 public:
  static constexpr uint64_t kLoggedSpans = 1 << 16;

  SpanReader();
  SpanReader(const SpanReader&) = delete;
  SpanReader& operator=(const SpanReader&) = delete;
  ~SpanReader();

  // The spans since the last call.
  std::vector<Span> Take();

 private:
  uint64_t next_;
};

}  // namespace mxrec
