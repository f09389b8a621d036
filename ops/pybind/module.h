#pragma once

#include <pybind11/numpy.h>
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

namespace mxrec::python {

template <typename T>
using Array = pybind11::array_t<T, pybind11::array::c_style | pybind11::array::forcecast>;

// Each file of bindings calls this from a static initializer, to have `bind` run at import.
// An engine Error reaches Python as `mxrec_pybind.EngineError`, with its `code`.
bool AddBindings(void (*bind)(pybind11::module_&));

}  // namespace mxrec::python
