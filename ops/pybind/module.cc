#include "pybind/module.h"

#include <vector>

#include "engine/base/error.h"

namespace mxrec::python {
namespace {

namespace py = pybind11;

std::vector<void (*)(py::module_&)>& Bindings() {
  static std::vector<void (*)(py::module_&)> bindings;
  return bindings;
}

void BindError(py::module_& module) {
  static const py::handle type =
      py::exception<Error>(module, "EngineError", PyExc_RuntimeError).release();
  py::register_exception_translator([](std::exception_ptr thrown) {
    try {
      std::rethrow_exception(thrown);
    } catch (const Error& error) {
      // A message may quote a damaged file, or a path that is not UTF-8.
      const py::object instance = type(py::bytes(error.what()).attr("decode")("utf-8", "replace"));
      instance.attr("code") = static_cast<int>(error.code());
      PyErr_SetObject(type.ptr(), instance.ptr());
    }
  });
}

}  // namespace

bool AddBindings(void (*bind)(py::module_&)) {
  Bindings().push_back(bind);
  return true;
}

PYBIND11_MODULE(mxrec_pybind, module) {
  module.doc() =
      "mx_rec's engine. It shares its live tables with the op library. Not a public API.";
  BindError(module);
  for (auto bind : Bindings()) bind(module);
}

}  // namespace mxrec::python
