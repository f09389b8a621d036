#include <map>

#include "engine/base/parallel.h"
#include "engine/base/stages.h"
#include "engine/table/registry.h"
#include "pybind/module.h"

namespace mxrec::python {
namespace {

namespace py = pybind11;

Array<float> InitialRows(const std::string& text, const Array<Key>& keys) {
  const TableOptions options = ParseOptions(text);
  const Initializer initializer(options, options.initializer.seed);
  Array<float> rows({keys.size(), py::ssize_t{options.dim}});
  for (py::ssize_t i = 0; i < keys.size(); ++i) {
    initializer.Fill(keys.data()[i], rows.mutable_data() + i * options.dim);
  }
  return rows;
}

std::map<std::string, int64_t> StageTotals() {
  std::map<std::string, int64_t> totals;
  for (size_t i = 0; i < kStageNames.size(); ++i) {
    totals[kStageNames[i]] = StageNanoseconds(static_cast<Stage>(i));
  }
  return totals;
}

const bool kTablesBound = AddBindings([](py::module_& module) {
  const py::call_guard<py::gil_scoped_release> without_gil;
  module.def("set_threads", SetThreads);
  module.def("watch_table", WatchTable);
  module.def("forget_table", ForgetTable);
  module.def("is_live", [](uint64_t id) { return LatestTable(id) != nullptr; }, without_gil);
  module.def("stats_of", StatsOf, without_gil);
  module.def("initial_rows", InitialRows);
  module.def("stage_nanoseconds", StageTotals);
});

}  // namespace
}  // namespace mxrec::python
