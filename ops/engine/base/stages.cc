#include "engine/base/stages.h"

#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <mutex>

#include "engine/base/fork.h"

namespace mxrec {
namespace {

std::array<std::atomic<int64_t>, kStageNames.size()> totals;
std::atomic<int> readers{0};

struct SpanLog {
  ForkSafeMutex mutex;
  std::vector<Span> ring = std::vector<Span>(SpanReader::kLoggedSpans);
  uint64_t written = 0;
};

// Never destroyed: a pipeline's threads may run while the process exits.
SpanLog& TheLog() {
  static auto* log = new SpanLog;
  return *log;
}

}  // namespace

int64_t Now() {
  const std::chrono::nanoseconds time = std::chrono::steady_clock::now().time_since_epoch();
  return time.count();
}

void RecordStage(Stage stage, int64_t start, int64_t detail) {
  const int64_t end = Now();
  start = std::clamp<int64_t>(start, 0, end);
  totals[static_cast<int>(stage)].fetch_add(end - start, std::memory_order_relaxed);
  if (readers.load(std::memory_order_relaxed) == 0) return;
  thread_local const int64_t thread = syscall(SYS_gettid);
  SpanLog& log = TheLog();
  std::lock_guard<ForkSafeMutex> lock(log.mutex);
  log.ring[log.written++ % log.ring.size()] = {static_cast<int>(stage), thread, start, end, detail};
}

int64_t StageNanoseconds(Stage stage) { return totals[static_cast<int>(stage)]; }

SpanReader::SpanReader() {
  SpanLog& log = TheLog();
  std::lock_guard<ForkSafeMutex> lock(log.mutex);
  next_ = log.written;
  ++readers;
}

SpanReader::~SpanReader() { --readers; }

std::vector<Span> SpanReader::Take() {
  SpanLog& log = TheLog();
  std::lock_guard<ForkSafeMutex> lock(log.mutex);
  if (log.written - next_ > kLoggedSpans) next_ = log.written - kLoggedSpans;
  std::vector<Span> spans;
  spans.reserve(log.written - next_);
  for (; next_ < log.written; ++next_) spans.push_back(log.ring[next_ % kLoggedSpans]);
  return spans;
}

}  // namespace mxrec
