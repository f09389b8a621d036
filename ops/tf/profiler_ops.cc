// Ops that time an input pipeline. Those inside a dataset are declared pure, or its iterator
// could not be saved. Their `after` inputs are never read: they order the op, and keep it from
// being folded into a constant.

#include <algorithm>
#include <array>
#include <atomic>

#include "engine/base/stages.h"
#include "tf/kernel.h"

namespace mxrec::tf {
namespace {

// The batches in a pipeline's queue. Pipelines are numbered in turn, so only those that are this
// many apart share a count.
std::atomic<int64_t>& QueuedIn(Context& context) {
  static std::array<std::atomic<int64_t>, 1024> queued;
  return queued[static_cast<uint64_t>(context.input(0).scalar<int64_t>()) % queued.size()];
}

void Clock(Context& context) { *context.output<int64_t>(0, {}) = Now(); }

void BeginRead(Context& context) {
  // A new iterator has dropped what the old one had queued.
  if (context.input(1).scalar<int64_t>() == 0) QueuedIn(context) = 0;
  Clock(context);
}

void EndRead(Context& context) {
  RecordStage(Stage::kSource, context.input(0).scalar<int64_t>());
  Clock(context);
}

void EndCut(Context& context) {
  RecordStage(Stage::kCut, context.input(1).scalar<int64_t>());
  ++QueuedIn(context);
  Clock(context);
}

void BeginWait(Context& context) {
  int64_t* began = context.output<int64_t>(0, {2});
  began[0] = Now();
  began[1] = std::max<int64_t>(QueuedIn(context), 0);
}

void EndWait(Context& context) {
  const Tensor began = context.input(1);
  began.ExpectSize(2, "the start of a wait");
  RecordStage(Stage::kWait, began.data<int64_t>()[0], began.data<int64_t>()[1]);
  // A restored iterator brings batches that were never counted.
  if (std::atomic<int64_t>& queued = QueuedIn(context); --queued < 0) ++queued;
}

const bool kProfilerOpsRegistered[] = {
    PureOp<BeginRead>("MxRecBeginRead", {"pipeline: int64", "batch: int64"}, {"now: int64"}),
    PureOp<EndRead>("MxRecEndRead", {"began: int64"}, {"now: int64"}),
    PureOp<Clock>("MxRecBeginCut", {"after: T"}, {"now: int64"}),
    PureOp<EndCut>("MxRecEndCut", {"pipeline: int64", "began: int64", "after: T"}, {"now: int64"}),
    StatefulOp<BeginWait>("MxRecBeginWait", {"pipeline: int64"}, {"began: int64"}),
    StatefulOp<EndWait>("MxRecEndWait", {"pipeline: int64", "began: int64"}, {}),
};

}  // namespace
}  // namespace mxrec::tf
