// The host's end of a channel, for NumPy arrays, and the queues in shared memory.

#include <cmath>
#include <map>
#include <thread>

#include "engine/channels/acl.h"
#include "engine/channels/shared_channel.h"
#include "pybind/module.h"

namespace mxrec::python {
namespace {

namespace py = pybind11;

channels::Timeout TimeoutOfSeconds(double seconds) {
  if (!(seconds >= 0 && seconds <= 1e9)) {
    Fail(Code::kInvalidArgument, "A channel's timeout is from 0 to 1e9 seconds, not ", seconds,
         ".");
  }
  return channels::Timeout(static_cast<int64_t>(std::ceil(seconds * 1000)));
}

// A copy: the message may outlive the call, in a thread that cannot take the GIL.
channels::Item ItemOfArray(const py::handle& value) {
  const py::array array = py::array::ensure(value, py::array::c_style);
  if (!array) Fail(Code::kInvalidArgument, "A message is a list of arrays.");
  for (const channels::TypeInfo& info : channels::DataTypes()) {
    if (!array.dtype().equal(py::dtype(info.name))) continue;
    auto item = channels::Item::Allocate(info.type, {array.shape(), array.shape() + array.ndim()});
    std::copy_n(static_cast<const char*>(array.data()), item.bytes.size, item.bytes.data.get());
    return item;
  }
  Fail(Code::kInvalidArgument, "A channel carries numbers and bools, and no array of ",
       std::string(py::str(array.dtype())), ".");
}

// Read-only, since its sender may still have the bytes.
py::array ArrayOfItem(const channels::Item& item) {
  const py::capsule owner(new Bytes(item.bytes),
                          [](void* bytes) { delete static_cast<Bytes*>(bytes); });
  py::array array(py::dtype(channels::InfoOf(item.type).name), item.dims, item.bytes.data.get(),
                  owner);
  array.attr("setflags")(false);
  return array;
}

// Every method runs with the GIL, except while it is in the channel.
class HostChannel {
 public:
  HostChannel(const std::string& name, const std::string& transport, bool to_device,
              size_t capacity, int32_t device, int64_t scope, bool shared_memory)
      : name_(name) {
    if (transport != "process" && transport != "acltdt") {
      Fail(Code::kInvalidArgument, "A transport is 'process' or 'acltdt', not '", transport, "'.");
    }
    py::gil_scoped_release release;
    channel_ = channels::OpenChannel(
        {transport == "acltdt" ? channels::Transport::kAcltdt : channels::Transport::kProcess, name,
         to_device ? channels::Direction::kToDevice : channels::Direction::kToHost, capacity,
         device, scope, shared_memory});
  }

  bool Send(const channels::Message& message, double seconds) {
    return With([&](auto& channel) { return channel.Send(message, TimeoutOfSeconds(seconds)); });
  }

  bool SendArrays(const py::list& arrays, double seconds) {
    channels::Message message;
    for (const py::handle& array : arrays) message.items.push_back(ItemOfArray(array));
    return Send(message, seconds);
  }

  py::object Receive(double seconds) {
    const auto message =
        With([&](auto& channel) { return channel.Receive(TimeoutOfSeconds(seconds)); });
    if (!message) return py::none();
    if (message->kind == channels::Message::Kind::kAbnormal) Fail(message->code, message->text);
    if (message->kind == channels::Message::Kind::kEndOfSequence) {
      PyErr_SetString(PyExc_EOFError, ("End of sequence on channel '" + name_ + "'.").c_str());
      throw py::error_already_set();
    }
    py::list arrays;
    for (const channels::Item& item : message->items) arrays.append(ArrayOfItem(item));
    return arrays;
  }

  void Clear() {
    With([](auto& channel) { channel.Clear(); });
  }
  size_t Size() {
    return With([](auto& channel) { return channel.Size(); });
  }

  // The name is free once the threads that were waiting have left, which this waits for.
  void Close() {
    std::shared_ptr<channels::Channel> channel = std::move(channel_);
    if (channel == nullptr) return;
    py::gil_scoped_release release;
    channel->Close(ClosedText());
    while (channel.use_count() > 1) std::this_thread::sleep_for(std::chrono::milliseconds(1));
    channel.reset();
  }

 private:
  std::string ClosedText() const { return "Channel '" + name_ + "' is closed."; }

  template <typename Use>
  std::invoke_result_t<Use, channels::Channel&> With(Use use) {
    std::shared_ptr<channels::Channel> held = channel_;
    if (held == nullptr) Fail(Code::kFailedPrecondition, ClosedText());
    py::gil_scoped_release release;
    const std::shared_ptr<channels::Channel> channel = std::move(held);
    return use(*channel);
  }

  const std::string name_;
  std::shared_ptr<channels::Channel> channel_;
};

// As in Rec SDK, the queue lasts as long as the process.
int64_t GetSharedMemory(const std::string& name, int32_t device, int64_t capacity) {
  static auto& kept = *new std::map<std::string, std::shared_ptr<channels::SharedQueue>>;
  if (device < 0 || capacity < 1) {
    Fail(Code::kInvalidArgument,
         "get_shm_mem needs a rankId of at least 0 and a capacity of at "
         "least 1, not ",
         device, " and ", capacity, ".");
  }
  const auto queue = channels::SharedQueue::Named(name, device, capacity, 0);
  kept[name] = queue;
  return queue->address();
}

const bool kChannelsBound = AddBindings([](py::module_& module) {
  using channels::Message;
  py::class_<HostChannel>(module, "Channel")
      .def(py::init<std::string, std::string, bool, size_t, int32_t, int64_t, bool>(),
           py::arg("name"), py::arg("transport"), py::arg("to_device"), py::arg("capacity") = 2,
           py::arg("device") = 0, py::arg("scope") = 0, py::arg("shared_memory") = false)
      .def("send", &HostChannel::SendArrays)
      .def("send_end",
           [](HostChannel& channel, double seconds) {
             return channel.Send(Message::EndOfSequence(), seconds);
           })
      .def("send_error",
           [](HostChannel& channel, int code, const std::string& text, double seconds) {
             if (code < 1 || code > 16) Fail(Code::kInvalidArgument, code, " is no error's code.");
             return channel.Send(Message::Abnormal(static_cast<Code>(code), text), seconds);
           })
      .def("receive", &HostChannel::Receive)
      .def("clear", &HostChannel::Clear)
      .def("size", &HostChannel::Size)
      .def("close", &HostChannel::Close);
  py::class_<channels::SharedQueue, std::shared_ptr<channels::SharedQueue>>(module, "SharedQueue")
      .def_property_readonly("address", &channels::SharedQueue::address);
  module.def("card_queues", channels::CardQueues);
  module.def("get_shm_mem", GetSharedMemory, py::arg("name"), py::arg("rankId"),
             py::arg("capacity"), "The address of the named queue in shared memory, for the card.");
  module.def("use_acl", channels::Acl::Use);
  module.def("check_chip_shares_memory", channels::SharedQueue::CheckChip);
  module.def("load_acl", [] { channels::Acl::Get(); });
  module.def("acl_init", [] { return channels::Acl::Get().aclInit(nullptr); });
});

}  // namespace
}  // namespace mxrec::python
