#include <map>
#include <optional>
#include <tuple>

#include "engine/base/parallel.h"
#include "engine/base/stages.h"
#include "engine/table/resource.h"
#include "pybind/module.h"

namespace mxrec::python {
namespace {

namespace py = pybind11;

Array<float> InitialRows(const std::string& text, const Array<Key>& keys) {
  const TableConfig config = ParseConfig(text);
  const Initializer initializer(config, config.initializer.seed);
  Array<float> rows({keys.size(), py::ssize_t{config.dim()}});
  const Field& weights = config.layout.weights();
  std::vector<std::byte> stored(keys.size() * weights.bytes());
  {
    Initializer::Filler filler(initializer);
    for (py::ssize_t i = 0; i < keys.size(); ++i)
      filler.Add(keys.data()[i], &stored[i * weights.bytes()]);
  }
  Widen(weights.dtype, stored.data(), keys.size(), weights.width, rows.mutable_data());
  return rows;
}

std::map<std::string, int64_t> StageTotals() {
  std::map<std::string, int64_t> totals;
  for (size_t i = 0; i < kStageNames.size(); ++i) {
    totals[kStageNames[i]] = StageNanoseconds(static_cast<Stage>(i));
  }
  return totals;
}

// EvictHook's state: see EvictionSchedule.
using HookState = std::tuple<int64_t, int64_t, int64_t, bool>;

HookState HookStateOf(int64_t handle) {
  const auto table = TableOf(handle);
  const EvictionSchedule schedule = Table::Locked(*table, Access::kKeepsRows).store().schedule();
  return {schedule.step, schedule.checked_at, schedule.evicted_at, schedule.is_behind};
}

void SetHookState(int64_t handle, const HookState& state) {
  const auto table = TableOf(handle);
  Table::Locked locked(*table, Access::kKeepsRows);
  EvictionSchedule& schedule = locked.store().schedule();
  std::tie(schedule.step, schedule.checked_at, schedule.evicted_at, schedule.is_behind) = state;
}

// Gives whether an eviction is requested, once that is set to `request`, if there is one.
bool EvictionRequest(int64_t handle, std::optional<bool> request) {
  const auto table = TableOf(handle);
  Table::Locked locked(*table, Access::kKeepsRows);
  if (locked.store_if_writable() == nullptr) return false;
  bool& is_requested = locked.store().schedule().is_requested;
  return is_requested = request.value_or(is_requested);
}

// Each kept table's handle number, and whether it is open.
std::vector<std::pair<int64_t, bool>> KeptHandles(TableResource& resource) {
  std::vector<std::pair<int64_t, bool>> handles;
  for (const auto& kept : resource.kept()) handles.emplace_back(kept.handle, kept.is_open);
  return handles;
}

const bool kTablesBound = AddBindings([](py::module_& module) {
  const py::call_guard<py::gil_scoped_release> without_gil;
  module.def("set_threads", SetThreads);
  py::class_<TableHandle>(module, "TableHandle")
      .def_property_readonly("number", &TableHandle::number);
  py::class_<TableResource, std::shared_ptr<TableResource>>(module, "TableResource")
      .def(py::init(&TableResource::Create))
      .def("configure", &TableResource::Configure)
      .def("open", &TableResource::Open)
      .def("stats", &TableResource::stats, without_gil)
      .def_property_readonly("is_open", [](TableResource& self) { return !!self.latest(); })
      .def("open_handles", &TableResource::open_handles)
      .def_static("find", &TableResource::Find)
      .def("keep_tables", &TableResource::KeepTables)
      .def("kept_tables", KeptHandles)
      .def("drop_kept", &TableResource::DropKept, without_gil);
  module.def("eviction_notes", HookStateOf, without_gil);
  module.def("set_eviction_notes", SetHookState, without_gil);
  module.def("eviction_vote", EvictionRequest, without_gil);
  module.def("time_of",
             [](const Array<int64_t>& times) { return TimeOf(times.data(), times.size()); });
  module.def("initial_rows", InitialRows);
  module.def("stage_nanoseconds", StageTotals);
});

}  // namespace
}  // namespace mxrec::python
