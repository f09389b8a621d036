#pragma once

#include "engine/base/strings.h"
#include "pybind/module.h"

namespace mxrec::python {

// From and to a list of bytes.
Strings StringsIn(const pybind11::list& texts);
pybind11::list ListOf(const Strings& strings);

}  // namespace mxrec::python
