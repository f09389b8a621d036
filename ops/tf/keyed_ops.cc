// The ops of tables whose cache the engine owns. See engine/table/keyed_table.h.

#include <sstream>

#include "engine/base/parallel.h"
#include "engine/table/keyed_table.h"
#include "tf/kernel.h"

namespace mxrec::tf {
namespace {

// Every group is counted before any is admitted, so their order does not matter.
void LookUp(Context& context) {
  const int groups = context.outputs() / 3;
  const bool preallocate = context.input(4 * groups).scalar<bool>();
  std::vector<std::function<void()>> lookups;
  for (int group = 0; group < groups; ++group) {
    const auto table = context.table(group);
    const Tensor keys = context.input(groups + group);
    const auto n = static_cast<int64_t>(keys.size());
    if (table->config().keeps_history()) {
      const Tensor counts = context.input(2 * groups + group);
      const Tensor times = context.input(3 * groups + group);
      counts.ExpectSize(n, "the keys' counts");
      const int64_t time = TimeOf(times.data<int64_t>(), times.size());
      KeyedTable(*table).Observe(keys.data<Key>(), counts.data<int32_t>(), n, time);
    }
    float* values = context.output_rows(group, n, table->config().dim());
    int32_t* targets = context.output<int32_t>(groups + group, {n});
    bool* found = context.output<bool>(2 * groups + group, {n});
    lookups.emplace_back([=] {
      KeyedTable keyed(*table);
      if (preallocate) keyed.Preallocate();
      keyed.LookUp(keys.data<Key>(), n, values, targets, found);
    });
  }
  RunAll(lookups);
}

std::vector<Slot> SlotsOf(const OptimizerSpec& optimizer, const Tensor& names,
                          const Tensor& initial_values) {
  std::vector<Slot> slots;
  std::istringstream words(names.text());
  for (std::string name; words >> name;) slots.push_back({name, 0});
  initial_values.ExpectSize(slots.size(), "the slots' initial values");
  for (size_t i = 0; i < slots.size(); ++i) {
    slots[i].initial_value = initial_values.data<float>()[i];
    slots[i].row_wise = optimizer.IsRowWise(1 + i);
  }
  return slots;
}

void UpdateByKey(Context& context) {
  constexpr int kLists = 6;
  const Tensor settings = context.input(0), parameters = context.input(2);
  const Tensor decays = context.input(3);
  settings.ExpectSize(2, "an update's settings");
  const OptimizerSpec optimizer = OptimizerSpec::From(static_cast<int>(settings.data<int64_t>()[0]),
                                                      parameters.data<float>(), parameters.size());
  const SlotClaim claim{settings.data<int64_t>()[1], context.input(1).scalar<bool>(),
                        SlotsOf(optimizer, context.input(4), context.input(5))};
  const int tables = (context.inputs() - kLists) / 3;
  decays.ExpectSize(tables, "the tables' weight decays");
  std::vector<std::function<void()>> updates;
  for (int i = 0; i < tables; ++i) {
    const auto table = context.table(kLists + i);
    const Tensor keys = context.input(kLists + tables + i);
    const Tensor gradients = context.input(kLists + 2 * tables + i);
    gradients.ExpectSize(keys.size() * table->config().dim(), "a table's gradient");
    updates.emplace_back([=, &claim, decay = decays.data<float>()[i]] {
      KeyedTable keyed(*table);
      keyed.Claim(claim);
      keyed.Update(optimizer, decay, keys.data<Key>(), gradients.data<float>(), keys.size());
    });
  }
  RunAll(updates);
}

// It gives the lookups' results as they are. Its other inputs are for its gradient.
void HookGradient(Context& context) {
  for (int i = 0; i < context.outputs(); ++i) context.forward(i, context.input(3 + i));
}

const bool kKeyedOpsRegistered[] = {
    StatefulOp<LookUp>("MxRecLookUp",
                       {"handles: G * int64", "keys: G * int64", "counts: G * int32",
                        "times: G * int64", "preallocate: bool"},
                       {"values: G * float", "targets: G * int32", "found: G * bool"}),
    // `settings` is the algorithm and the optimizer's number. Spaces part the slots' names.
    StatefulOp<UpdateByKey>("MxRecUpdateByKey",
                            {"settings: int64", "is_new: bool", "parameters: float",
                             "decays: float", "slot_names: uint8", "slot_values: float",
                             "handles: T * int64", "keys: T * int64", "gradients: T * float"},
                            {}),
    PureOp<HookGradient>("MxRecHookGradient",
                         {"token: float", "keys: int64", "targets: int32", "results: N * float",
                          "positions: N * int32", "bags: N * int32", "weights: N * float"},
                         {"same_results: N * float"}),
};

}  // namespace
}  // namespace mxrec::tf
