// A table's life and upkeep.

#include <algorithm>

#include "engine/base/pages.h"
#include "tf/kernel.h"

namespace mxrec::tf {
namespace {

void OpenTable(Context& context) {
  std::lock_guard lock(context.state().mutex);
  auto& handle = context.state().handle;
  if (!handle) handle = TableResource::OpenStored(context.input(0).text());
  handle->MarkUsed();
  *context.output<int64_t>(0, {}) = handle->number();
}

// It only allots the id. The batch begins with its first fetch.
void NewBatch(Context& context) {
  int64_t* batch = context.output<int64_t>(0, {2});
  batch[0] = context.handle(0);
  batch[1] = NewBatchId();
}

void Reset(Context& context) { context.table(0)->Reset(); }

// Zeros that take no RAM until they are used, or at once if a 1 follows the two lengths in `shape`.
// A fourth number limits that to the first rows.
void Allocate(Context& context) {
  const Tensor shape = context.input(0);
  const bool at_once = (shape.size() == 3 || shape.size() == 4) && shape.data<int64_t>()[2] == 1;
  if (!at_once) shape.ExpectSize(2, "a cache's shape");
  const int64_t rows = shape.data<int64_t>()[0], dim = shape.data<int64_t>()[1];
  float* data = context.output<float>(0, {rows, dim});
  const int64_t first = shape.size() == 4 ? std::clamp<int64_t>(shape.data<int64_t>()[3], 0, rows)
                        : at_once         ? rows
                                          : 0;
  if (first > 0) ZeroNow(data, first * dim * sizeof(float));
  if (first < rows) ZeroLazily(data + first * dim, (rows - first) * dim * sizeof(float));
}

void Evict(Context& context) { *context.output<int64_t>(0, {}) = context.table(0)->Evict(); }

void SetThreshold(Context& context) {
  context.table(0)->SetAccessThreshold(context.input(1).scalar<int64_t>());
  context.forward(0, context.input(1));
}

void CountWith(Context& context) {
  context.table(0)->CountWith(*context.table(1));
  context.forward(0, context.input(0));
}

// A message of zeros withdraws the refusal.
void Refuse(Context& context) {
  const std::string message = context.input(0).text();
  if (message[0] != '\0') Fail(Code::kFailedPrecondition, message);
  context.output<float>(0, {0});
  context.output<int32_t>(1, {0});
  context.output<bool>(2, {0});
}

void FailWith(Context& context) {
  const bool is_bad_argument = context.input(1).scalar<bool>();
  Fail(is_bad_argument ? Code::kInvalidArgument : Code::kFailedPrecondition,
       context.input(0).text());
}

const bool kTableOpsRegistered[] = {
    StatefulOp<OpenTable>("MxRecTable", {"options: uint8"}, {"handle: int64"}),
    StatefulOp<NewBatch>("MxRecBatch", {"handle: int64"}, {"batch: int64"}),
    StatefulOp<Reset>("MxRecReset", {"handle: int64"}, {}),
    StatefulOp<Allocate>("MxRecAllocate", {"shape: int64"}, {"zeros: float"}),
    StatefulOp<Evict>("MxRecEvict", {"handle: int64"}, {"evicted: int64"}),
    StatefulOp<SetThreshold>("MxRecSetThreshold", {"handle: int64", "threshold: int64"},
                             {"threshold_set: int64"}),
    StatefulOp<CountWith>("MxRecCountWith", {"handle: int64", "leader: int64"},
                          {"same_handle: int64"}),
    StatefulOp<Refuse>("MxRecRefuse", {"message: uint8"},
                       {"values: float", "indices: int32", "flags: bool"}),
    StatefulOp<FailWith>("MxRecFail", {"message: uint8", "is_bad_argument: bool"}, {}),
};

}  // namespace
}  // namespace mxrec::tf
