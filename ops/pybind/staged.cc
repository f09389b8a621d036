#include "engine/staged/planner.h"
#include "pybind/module.h"

namespace mxrec::python {
namespace {

namespace py = pybind11;

// Its code and text, or None.
py::object LastPlannerError() {
  const std::optional<staged::Failure> error = staged::TakePlannerError();
  if (!error) return py::none();
  return py::make_tuple(static_cast<int>(error->code),
                        py::bytes(error->text).attr("decode")("utf-8", "replace"));
}

const bool kStagedBound = AddBindings([](py::module_& module) {
  using staged::SlowWait;
  module.def("take_planner_error", LastPlannerError);
  // It has the `state` of an Exchange.
  py::class_<SlowWait, std::shared_ptr<SlowWait>>(module, "PlannerWait")
      .def_property_readonly("name", &SlowWait::name)
      .def_property_readonly("began", &SlowWait::began)
      .def("state", [](const SlowWait& wait) { return TheExchanges().StateOf(*wait.exchange()); })
      .def("end", &SlowWait::End);
  module.def("planner_waits", SlowWait::All);
  module.def("card_progress", [] {
    const staged::CardProgress progress = staged::CardProgress::Current();
    return std::make_pair(progress.reached, progress.is_in_step);
  });
});

}  // namespace
}  // namespace mxrec::python
