#include "engine/staged/planner.h"
#include "pybind/module.h"

namespace mxrec::python {
namespace {

namespace py = pybind11;

// Its code and text, or None.
py::object LastPlannerError() {
  const std::optional<staged::PlannerError> error = staged::TakePlannerError();
  if (!error) return py::none();
  return py::make_tuple(static_cast<int>(error->code),
                        py::bytes(error->text).attr("decode")("utf-8", "replace"));
}

const bool kStagedBound =
    AddBindings([](py::module_& module) { module.def("take_planner_error", LastPlannerError); });

}  // namespace
}  // namespace mxrec::python
