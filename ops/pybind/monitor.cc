#include <algorithm>
#include <cstring>

#include "engine/base/error.h"
#include "engine/base/stages.h"
#include "engine/monitor/guard.h"
#include "engine/table/resource.h"
#include "pybind/module.h"

namespace mxrec::python {
namespace {

namespace py = pybind11;

void RecordNamedStage(const std::string& name, int64_t start) {
  const auto found = std::find(kStageNames.begin(), kStageNames.end(), name);
  if (found == kStageNames.end()) Fail(Code::kInvalidArgument, "No stage is named '", name, "'.");
  RecordStage(static_cast<Stage>(found - kStageNames.begin()), start);
}

// One row for each span, with its fields in order.
Array<int64_t> TakeSpans(SpanReader& reader) {
  const std::vector<Span> spans = reader.Take();
  Array<int64_t> rows({spans.size(), sizeof(Span) / sizeof(int64_t)});
  if (!spans.empty()) std::memcpy(rows.mutable_data(), spans.data(), spans.size() * sizeof(Span));
  return rows;
}

std::shared_ptr<Guard> MakeGuard(double decay, int64_t warmup_samples, double threshold,
                                 double jump_threshold, double outlier_ratio) {
  return Guard::Make({decay, warmup_samples, threshold, jump_threshold, outlier_ratio});
}

int64_t AddChannel(Guard& guard, const std::string& kind, std::string name) {
  return guard.AddChannel(kind == "checksum" ? Guard::Kind::kChecksum : Guard::Kind::kGradient,
                          std::move(name));
}

const bool kMonitorBound = AddBindings([](py::module_& module) {
  module.attr("STAGE_NAMES") = py::tuple(py::cast(kStageNames));
  module.def("record_stage", RecordNamedStage);
  module.def("check_may_save",
             [](int64_t handle) { Guard::CheckMaySave(TableOf(handle)->config().id); });
  py::class_<SpanReader>(module, "SpanReader").def(py::init<>()).def("take", TakeSpans);
  py::class_<Guard, std::shared_ptr<Guard>>(module, "Guard")
      .def(py::init(&MakeGuard))
      .def_property_readonly("id", &Guard::id)
      .def("add_channel", AddChannel)
      .def("rest", &Guard::Rest)
      .def("take_events", &Guard::TakeEvents)
      .def("suspect", &Guard::Suspect)
      .def("protect", &Guard::Protect)
      .def("clear", &Guard::Clear)
      .def("verify_products", [](Guard& guard, bool on) { guard.verifies_products = on; });
});

}  // namespace
}  // namespace mxrec::python
