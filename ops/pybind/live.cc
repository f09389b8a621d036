// Operations on one rank's shard of a table, for mx_rec.distributed.live.

#include "engine/table/live.h"

#include "engine/device/device_cache.h"
#include "engine/table/resource.h"
#include "pybind/strings.h"

namespace mxrec::python {
namespace {

namespace py = pybind11;

std::vector<int64_t> ShapeOfArray(const py::array& array) {
  return {array.shape(), array.shape() + array.ndim()};
}

// A step that failed on a device may have left a swap pending.
std::shared_ptr<Table> SettledTable(int64_t handle) {
  auto table = TableOf(handle);
  DeviceCache(*table).Settle();
  return table;
}

size_t AssignOwn(int64_t handle, const Array<Key>& keys, const Array<float>& rows,
                 const Array<int64_t>& strings, bool cache_on_host, bool only_checks) {
  const Assignment assignment{keys.data(),   ShapeOfArray(keys),
                              rows.data(),   ShapeOfArray(rows),
                              cache_on_host, {strings.data(), strings.data() + strings.size()}};
  py::gil_scoped_release released;
  if (!only_checks) return AssignRows(*SettledTable(handle), assignment);
  CheckAssignment(*SettledTable(handle), assignment);
  return 0;
}

size_t RemoveOwn(int64_t handle, const Array<Key>& keys) {
  py::gil_scoped_release released;
  return RemoveKeys(*SettledTable(handle), keys.data(), keys.size());
}

py::tuple ExportOwn(int64_t handle) {
  const auto table = TableOf(handle);
  auto all = std::make_unique<ExportedRows>();
  {
    py::gil_scoped_release released;
    *all = ExportRows(*table);
  }
  const py::list strings = ListOf(std::exchange(all->strings, {}));
  const py::capsule owner(all.get(), [](void* rows) { delete static_cast<ExportedRows*>(rows); });
  const ExportedRows& rows = *all.release();
  const py::ssize_t n = rows.size, dim = table->config().dim();
  return py::make_tuple(Array<Key>(n, rows.keys.as<Key>(), owner),
                        Array<float>({n, dim}, rows.rows.as<float>(), owner), strings);
}

py::tuple SearchOwn(int64_t handle, const Array<float>& queries, int64_t k) {
  const auto table = TableOf(handle);
  const std::vector<int64_t> shape = SearchShape(table->config(), ShapeOfArray(queries), k);
  Array<float> scores(shape);
  Array<Key> keys(shape);
  float* const scores_out = scores.mutable_data();
  Key* const keys_out = keys.mutable_data();
  Strings strings;
  {
    py::gil_scoped_release released;
    strings = SearchRows(*table, queries.data(), queries.size() / table->config().dim(), k,
                         scores_out, keys_out);
  }
  return py::make_tuple(scores, keys, ListOf(strings));
}

const bool kLiveBound = AddBindings([](py::module_& module) {
  module.def("assign_rows", AssignOwn);
  module.def("remove_keys", RemoveOwn);
  module.def("export_rows", ExportOwn);
  module.def("search_rows", SearchOwn);
});

}  // namespace
}  // namespace mxrec::python
