// The host's one op for staged swaps. See engine/staged/planner.h.

#include "engine/staged/planner.h"
#include "tf/kernel.h"

namespace mxrec::tf {
namespace {

// The planner starts at the first run, and stops when the session closes.
void StartPlanner(Context& context) {
  KernelState& state = context.state();
  std::lock_guard lock(state.mutex);
  if (!state.owned) {
    const int members = context.inputs() - 1;
    std::vector<std::shared_ptr<Table>> tables;
    for (int i = 0; i < members; ++i) tables.push_back(context.table(i));
    state.owned = staged::Planner::Start(staged::ParsePlannerSpec(context.input(members).text()),
                                         std::move(tables));
  }
  *context.output<int64_t>(0, {}) = static_cast<staged::Planner*>(state.owned.get())->number();
}

const bool kStagedOpsRegistered[] = {
    StatefulOp<StartPlanner>("MxRecPlanner", {"handles: M * int64", "spec: uint8"},
                             {"planner: int64"}),
};

}  // namespace
}  // namespace mxrec::tf
