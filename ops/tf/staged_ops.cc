// The host's one op for staged swaps. See engine/staged/planner.h.

#include "engine/base/weak_registry.h"
#include "engine/channels/acl.h"
#include "engine/staged/planner.h"
#include "tf/kernel.h"

namespace mxrec::tf {
namespace {

// By a table's handle and the spec. A plug-in may give each distinct run a kernel of its own.
auto& running_planners = *new WeakRegistry<staged::Planner, std::string>;

// The planner starts at the first run, and stops when the session closes.
void StartPlanner(Context& context) {
  KernelState& state = context.state();
  std::lock_guard lock(state.mutex);
  if (!state.owned) {
    const int members = context.inputs() - 1;
    const std::string spec(context.input(members).text());
    const std::string key = std::to_string(context.input(0).scalar<int64_t>()) + " " + spec;
    std::shared_ptr<staged::Planner> planner = running_planners.Find(key);
    std::vector<std::shared_ptr<Table>> tables;
    for (int i = 0; i < members; ++i) tables.push_back(context.table(i));
    if (!planner) {
      const staged::PlannerSpec parsed = staged::ParsePlannerSpec(spec);
      // A restore starts a card's planner. Where a model is loaded with no card, no step can come.
      if (parsed.transport == channels::Transport::kAcltdt && !channels::Acl::IsInstalled()) {
        *context.output<int64_t>(0, {}) = 0;
        return;
      }
      planner = staged::Planner::Start(parsed, std::move(tables),
                                       parsed.peers ? &TheExchanges() : nullptr);
    }
    running_planners.Put(key, planner);
    state.owned = std::move(planner);
  }
  *context.output<int64_t>(0, {}) = static_cast<staged::Planner*>(state.owned.get())->number();
}

const bool kStagedOpsRegistered[] = {
    StatefulOp<StartPlanner>("MxRecPlanner", {"handles: M * int64", "spec: uint8"},
                             {"planner: int64"}),
};

}  // namespace
}  // namespace mxrec::tf
