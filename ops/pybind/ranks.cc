// What mx_rec.distributed needs of the engine.

#include <unistd.h>

#include <chrono>
#include <cstdio>
#include <future>
#include <thread>

#include "engine/base/error.h"
#include "engine/math/dedup.h"
#include "engine/math/gradient_sum.h"
#include "engine/ranks/encoding.h"
#include "engine/ranks/owners.h"
#include "engine/ranks/sentinels.h"
#include "engine/ranks/service.h"
#include "engine/table/resource.h"
#include "pybind/module.h"

namespace mxrec::python {
namespace {

namespace py = pybind11;

void ExpectSize(const py::array& array, size_t size) {
  if (static_cast<size_t>(array.size()) != size) {
    Fail(Code::kInvalidArgument, "Expected ", size, " values, and got ", array.size(),
         ". Give every rank the same tables.");
  }
}

KeyCounts KeyCountsOf(const Table& table, const Array<Key>& keys, const Array<int32_t>& counts,
                      int64_t time) {
  if (table.config().keeps_history()) ExpectSize(counts, keys.size());
  return {keys.data(), counts.data(), static_cast<size_t>(keys.size()), time};
}

template <typename Fill>
py::tuple RowsOf(const Table& table, const Array<Key>& keys, const Fill& fill) {
  Array<float> values({keys.size(), py::ssize_t{table.config().dim()}});
  Array<bool> found(keys.size());
  float* rows = values.mutable_data();
  bool* flags = found.mutable_data();
  {
    py::gil_scoped_release released;
    fill(rows, flags);
  }
  return py::make_tuple(values, found);
}

py::tuple ReadRows(int64_t handle, const Array<Key>& keys) {
  const auto table = TableOf(handle);
  return RowsOf(*table, keys, [&](float* values, bool* found) {
    table->Read(keys.data(), keys.size(), values, found);
  });
}

py::tuple PullRows(int64_t handle, const Array<Key>& keys, const Array<int32_t>& counts,
                   int64_t time) {
  const auto table = TableOf(handle);
  const KeyCounts seen = KeyCountsOf(*table, keys, counts, time);
  return RowsOf(*table, keys,
                [&](float* values, bool* found) { Pull(*table, seen, values, found); });
}

void PushGradients(int64_t handle, int algorithm, const Array<float>& parameters,
                   bool skip_non_finite, const std::vector<size_t>& fields, const Array<Key>& keys,
                   const Array<float>& gradients) {
  const auto table = TableOf(handle);
  ExpectSize(gradients, keys.size() * table->config().dim());
  OptimizerSpec optimizer = OptimizerSpec::From(algorithm, parameters.data(), parameters.size());
  optimizer.skip_non_finite = skip_non_finite;
  py::gil_scoped_release released;
  Push(*table, optimizer, fields, keys.data(), gradients.data(), keys.size());
}

void AddToRows(int64_t handle, const Array<Key>& keys, const Array<int32_t>& counts, int64_t time,
               const Array<float>& differences) {
  const auto table = TableOf(handle);
  ExpectSize(differences, keys.size() * table->config().dim());
  const KeyCounts seen = KeyCountsOf(*table, keys, counts, time);
  py::gil_scoped_release released;
  AddDifferences(*table, seen, differences.data());
}

// The distinct keys in the order that they first occur, and each key's index among them.
py::tuple Distinct(const Array<Key>& keys) {
  thread_local Dedup dedup;
  Array<int32_t> inverse(keys.size());
  int32_t* out = inverse.mutable_data();
  {
    py::gil_scoped_release released;
    dedup.Begin(keys.size());
    dedup.Add(keys.data(), keys.size(), out);
  }
  return py::make_tuple(Array<Key>(dedup.size(), dedup.keys()), inverse);
}

// Adds up the rows of `parts`, taken as one array, at their `inverse` indices. Each index is used.
Array<float> SumAt(const Array<int32_t>& inverse, size_t size,
                   const std::vector<Array<float>>& parts, size_t dim) {
  CheckIndices(inverse.data(), inverse.size(), size, "A key's inverse index");
  std::vector<LookupGradient> gradients;
  size_t next = 0;
  for (const Array<float>& part : parts) {
    const size_t n = part.size() / std::max<size_t>(dim, 1);
    gradients.push_back({{n, inverse.data() + next}, part.data()});
    next += n;
  }
  ExpectSize(inverse, next);
  std::vector<int32_t> rows(size), summed(size);
  const GradientSum sum(rows.data(), size, gradients);
  if (sum.size() != size) Fail(Code::kInvalidArgument, "Some keys have no gradient.");
  Array<float> sums({size, dim});
  float* out = sums.mutable_data();
  {
    py::gil_scoped_release released;
    sum.Write(dim, summed.data(), out);
  }
  return sums;
}

// Each key's index once they are grouped by owner, and how many each rank owns.
py::tuple OrderByOwner(const Array<Key>& keys, uint32_t ranks) {
  const OwnerOrder order(keys.data(), keys.size(), ranks);
  return py::make_tuple(Array<int32_t>(order.new_indices.size(), order.new_indices.data()),
                        Array<int32_t>(ranks, order.sizes.data()));
}

// Rows [n, dim] as they travel in a 16-bit dtype, and back.
Array<uint8_t> NarrowedRows(int32_t dtype, const Array<float>& values) {
  const size_t n = values.shape(0), dim = values.shape(1);
  Array<uint8_t> rows({n, RowBytes(DTypeOf(dtype), dim)});
  NarrowFinite(DTypeOf(dtype), values.data(), n, dim,
               reinterpret_cast<std::byte*>(rows.mutable_data()));
  return rows;
}

Array<float> WidenedRows(int32_t dtype, const Array<uint8_t>& rows, size_t dim) {
  const size_t n = rows.shape(0);
  ExpectSize(rows, n * RowBytes(DTypeOf(dtype), dim));
  Array<float> values({n, dim});
  Widen(DTypeOf(dtype), reinterpret_cast<const std::byte*>(rows.data()), n, dim,
        values.mutable_data());
  return values;
}

// Ends the process unless it is cancelled in time. MPI's start-up can be left in no other way.
class Watchdog {
 public:
  Watchdog(double seconds, std::string message)
      : thread_([seconds, message, cancelled = cancel_.get_future()] {
          const std::chrono::duration<double> limit(std::min(seconds, 1e8));
          if (cancelled.wait_for(limit) == std::future_status::ready) return;
          std::fprintf(stderr, "%s\n", message.c_str());
          _exit(1);
        }) {}
  ~Watchdog() { Cancel(); }

  void Cancel() {
    if (!thread_.joinable()) return;
    cancel_.set_value();
    thread_.join();
  }

 private:
  std::promise<void> cancel_;
  std::thread thread_;
};

// MPI_Finalize waits for every rank, with no limit. mpi4py calls it once Python has shut down, just
// after any function that was registered later.
void LimitFinalize(double seconds, const std::string& message) {
  static auto* const limit = new std::pair<double, std::string>;
  *limit = {seconds, message};
  Py_AtExit([] { new Watchdog(limit->first, limit->second); });
}

// Within `with`, no table of this process is initialized or restored.
struct NoReplacements {
  void Enter() {
    if (ReplacementGate().try_lock()) return;
    py::gil_scoped_release released;
    ReplacementGate().lock();
  }
  void Exit(const py::args&) { ReplacementGate().unlock(); }
};

// Whether a table's rows may differ from its last save's, and what else a save would keep.
std::pair<bool, TableState> UnsavedState(int64_t handle) {
  const auto table = TableOf(handle);
  Table::Locked locked(*table, Access::kKeepsRows);
  const RowStore* store = locked.store_if_writable();
  return {store != nullptr && store->is_touched(), locked.rows().state()};
}

const bool kRanksBound = AddBindings([](py::module_& module) {
  const py::call_guard<py::gil_scoped_release> without_gil;
  module.def("replacements", [](int64_t handle) { return TableOf(handle)->replacements(); });
  module.def("stats_at", [](int64_t handle) { return TableOf(handle)->stats(); }, without_gil);
  module.def("unsaved_state", UnsavedState, without_gil);
  module.def("is_bound", [](int64_t handle) { return IsBound(*TableOf(handle)); }, without_gil);
  module.def("read_rows", ReadRows);
  module.def("pull_rows", PullRows);
  module.def("push_gradients", PushGradients);
  module.def("add_to_rows", AddToRows);
  module.def("distinct", Distinct);
  module.def("sum_at", SumAt);
  module.def("order_by_owner", OrderByOwner);
  module.def("narrowed_rows", NarrowedRows);
  module.def("widened_rows", WidenedRows);
  module.def("limit_finalize", LimitFinalize);
  module.def("consume_sentinel", ConsumeSentinel);
  module.def("settle_sentinel_events", SettleSentinelEvents);
  module.def("take_sentinel_events", [] {
    std::vector<std::tuple<int64_t, int64_t, bool, bool>> events;
    for (const Sentinel& sentinel : TakeSentinelEvents()) {
      events.emplace_back(sentinel.run, sentinel.listener, sentinel.is_consumed, sentinel.is_freed);
    }
    return events;
  });
  py::class_<NoReplacements>(module, "NoReplacements")
      .def(py::init())
      .def("__enter__", &NoReplacements::Enter)
      .def("__exit__", &NoReplacements::Exit);
  py::class_<Watchdog>(module, "Watchdog")
      .def(py::init<double, std::string>())
      .def("cancel", &Watchdog::Cancel);
});

}  // namespace
}  // namespace mxrec::python
