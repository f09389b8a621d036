// The strings of live tables, for the services between ranks. See engine/table/key_strings.h.

#include "pybind/strings.h"

#include <unordered_set>

#include "engine/table/resource.h"

namespace mxrec::python {

namespace py = pybind11;

Strings StringsIn(const py::list& texts) {
  Strings strings;
  for (const py::handle text : texts) strings.Add(text.cast<std::string_view>());
  return strings;
}

py::list ListOf(const Strings& strings) {
  py::list texts(strings.size());
  for (size_t i = 0; i < strings.size(); ++i) texts[i] = py::bytes(strings[i]);
  return texts;
}

namespace {

template <void (RowStore::*kGive)(const int64_t*, size_t)>
void GiveStrings(int64_t handle, const Array<int64_t>& words) {
  py::gil_scoped_release released;
  const auto table = TableOf(handle);
  (Table::Locked(*table).store().*kGive)(words.data(), words.size());
}

Array<int64_t> DistinctStrings(const Array<int64_t>& words) {
  std::unordered_set<Key> seen;
  PackedStrings packed;
  ForEachPacked(words.data(), words.size(), [&](Key key, std::string_view text) {
    if (seen.insert(key).second) Pack(key, text, &packed);
  });
  return Array<int64_t>(packed.size(), packed.data());
}

const bool kStringsBound = AddBindings([](py::module_& module) {
  module.def("offer_strings", GiveStrings<&RowStore::OfferStrings>);
  module.def("keep_strings", GiveStrings<&RowStore::KeepStrings>);
  module.def("distinct_strings", DistinctStrings);
});

}  // namespace
}  // namespace mxrec::python
