// Messages and exchanges between ranks. Arrays cross as flat bytes, with no copy.

#include "engine/ranks/pending_exchange.h"
#include "pybind/module.h"

namespace mxrec::python {
namespace {

namespace py = pybind11;

// The engine lets go of an array on any thread, where it cannot wait for the GIL.
struct Returned {
  std::mutex mutex;
  std::vector<py::handle> arrays;
};

Returned& TheReturned() {
  static auto* returned = new Returned;
  return *returned;
}

Bytes Lend(const Array<uint8_t>& array) {
  const std::shared_ptr<const void> owner(array.inc_ref().ptr(), [](PyObject* object) {
    std::lock_guard<std::mutex> lock(TheReturned().mutex);
    TheReturned().arrays.emplace_back(object);
  });
  return Bytes::Lent(array.data(), array.size(), owner);
}

void ReleaseReturned() {
  std::unique_lock<std::mutex> lock(TheReturned().mutex);
  const std::vector<py::handle> arrays = std::exchange(TheReturned().arrays, {});
  lock.unlock();
  for (const py::handle& array : arrays) array.dec_ref();
}

Array<uint8_t> ArrayOf(const Bytes& bytes) {
  const py::capsule owner(new Bytes(bytes), [](void* kept) { delete static_cast<Bytes*>(kept); });
  return Array<uint8_t>(bytes.size, bytes.as<uint8_t>(), owner);
}

void SendMessage(int peer, const std::string& body, const std::vector<Array<uint8_t>>& arrays) {
  std::vector<Bytes> pieces;
  for (const Array<uint8_t>& array : arrays) pieces.push_back(Lend(array));
  py::gil_scoped_release released;
  TheExchanges().SendMessage(peer, body, pieces);
}

// The messages, and whether an exchange has changed.
py::tuple PollWire() {
  Exchanges::Events events;
  {
    py::gil_scoped_release released;
    events = TheExchanges().Poll();
  }
  ReleaseReturned();
  if (!events.error.empty()) Fail(Code::kInternal, events.error);
  py::list messages;
  for (const Message& message : events.messages) {
    py::list arrays;
    for (const Message::Piece& piece : message.pieces) arrays.append(ArrayOf(piece.bytes));
    messages.append(py::make_tuple(message.sender, py::bytes(message.body), arrays));
  }
  return py::make_tuple(messages, events.exchanges_changed);
}

// The bytes, the bytes in a row, the rows, and how many go to each rank, if not all to all.
using GivenColumn = std::tuple<Array<uint8_t>, size_t, size_t, std::optional<std::vector<size_t>>>;

// pybind11 needs a complete type.
struct Started {
  std::shared_ptr<Exchange> exchange;
};

Started StartExchange(const std::string& name, const std::string& signature,
                      const std::vector<GivenColumn>& given) {
  const size_t ranks = TheExchanges().ranks();
  std::vector<Column> columns;
  for (const auto& [array, row_bytes, rows, sizes] : given) {
    if (sizes && sizes->size() != ranks)
      throw py::value_error("A column has a size for each rank.");
    columns.push_back(sizes ? Column::Split(Lend(array), row_bytes, sizes->data(), ranks)
                            : Column::ToAll(Lend(array), row_bytes, rows, ranks));
    if (columns.back().rows() * row_bytes != columns.back().bytes.size) {
      throw py::value_error("A column's sizes must add up to its rows.");
    }
  }
  py::gil_scoped_release released;
  return {TheExchanges().Start(name, signature, std::move(columns))};
}

// For each column, the ranks' bytes joined, and the rows from each.
py::list ResultOf(const Started& started) {
  std::vector<Gathered> columns;
  {
    py::gil_scoped_release released;
    columns = TheExchanges().TakeResult(*started.exchange);
    for (const Gathered& column : columns) column.Join();
  }
  py::list result;
  for (const Gathered& column : columns) {
    py::list sizes;
    for (const Column::Piece& piece : column.pieces) sizes.append(piece.rows);
    result.append(py::make_tuple(ArrayOf(column.bytes), sizes));
  }
  return result;
}

const bool kWireBound = AddBindings([](py::module_& module) {
  const py::call_guard<py::gil_scoped_release> without_gil;
  module.def("open_wire", [](int rank, int ranks, const std::string& path, uintptr_t communicator,
                             uintptr_t byte_type, int any_source, size_t request, size_t status) {
    auto network = ConnectToMpi({path, communicator, byte_type, any_source, request, status});
    SetTheExchanges(std::make_unique<Exchanges>(std::move(network), rank, ranks));
  });
  module.def("send_message", SendMessage);
  module.def("poll_wire", PollWire);
  module.def("wire_is_busy", [] { return TheExchanges().is_busy(); }, without_gil);
  module.def("abandon_wire", [] { TheExchanges().Abandon(); }, without_gil);
  module.def("close_wire", [] { TheExchanges().Close(); }, without_gil);
  module.def("wire_totals", [] {
    const Exchanges::Totals totals = TheExchanges().totals();
    return std::make_tuple(totals.exchanges, totals.bytes_sent, totals.bytes_received);
  });

  py::class_<ExchangeState>(module, "ExchangeState")
      .def_readonly("absent", &ExchangeState::absent)
      .def_readonly("withdrawn_by", &ExchangeState::withdrawn_by)
      .def_readonly("input_ended", &ExchangeState::input_ended)
      .def_readonly("differing_rank", &ExchangeState::differing_rank)
      .def_readonly("first_signature", &ExchangeState::first_signature)
      .def_readonly("differing_signature", &ExchangeState::differing_signature)
      .def_readonly("is_done", &ExchangeState::is_done)
      .def_readonly("messages_before", &ExchangeState::messages_before);
  py::class_<Started>(module, "Exchange")
      .def("state", [](const Started& it) { return TheExchanges().StateOf(*it.exchange); })
      .def("result", ResultOf);
  module.def("start_exchange", StartExchange);
  module.def(
      "pending_exchange",
      [](int64_t number) { return Started{PendingExchange::Find(number)->exchange()}; },
      without_gil);
  module.def("withdraw", [](const std::string& name, bool input_ended) {
    TheExchanges().Withdraw(name, input_ended);
  });
  module.def("started_elsewhere", [] { return TheExchanges().StartedElsewhere(); });
  module.def("may_wait_again", MayWaitAgain, without_gil);
  module.attr("PATIENCE_SECONDS") = std::chrono::duration<double>(kPatience).count();
  module.def("barriers", [] { return TheExchanges().barriers(); });
  module.def("restart_exchanges", [] { TheExchanges().Restart(); });
});

}  // namespace
}  // namespace mxrec::python
