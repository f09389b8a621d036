#include "engine/base/stages.h"

#include <atomic>

namespace mxrec {
namespace {

std::array<std::atomic<int64_t>, kStageNames.size()> totals;

}  // namespace

StageTimer::~StageTimer() {
  const std::chrono::nanoseconds spent = std::chrono::steady_clock::now() - start_;
  totals[static_cast<int>(stage_)].fetch_add(spent.count(), std::memory_order_relaxed);
}

int64_t StageNanoseconds(Stage stage) { return totals[static_cast<int>(stage)]; }

}  // namespace mxrec
