#include "engine/channels/channel.h"

#include <tuple>

#include "engine/base/weak_registry.h"
#include "engine/channels/acl_channel.h"
#include "engine/channels/process_channel.h"
#include "engine/channels/shared_channel.h"

namespace mxrec::channels {
namespace {

constexpr size_t kMostNameBytes = 127;
constexpr size_t kMostMessages = 8192;

// A name belongs to a scope in the process, and to a device on a card.
using Place = std::tuple<Transport, int64_t, std::string>;

struct OpenChannels {
  std::mutex opening;
  WeakRegistry<Channel, Place> ends;
};

size_t BytesFor(DataType type, const Dims& dims) {
  size_t bytes = InfoOf(type).bytes;
  for (int64_t length : dims) {
    if (length < 0 || __builtin_mul_overflow(bytes, length, &bytes) || bytes >> 62 != 0) {
      Fail(Code::kInvalidArgument, "A tensor in a message cannot have a dimension of ", length,
           ".");
    }
  }
  return bytes;
}

void CheckOptions(const ChannelOptions& options) {
  const std::string& name = options.name;
  if (name.empty() || name.size() > kMostNameBytes || name.find('\0') != std::string::npos) {
    Fail(Code::kInvalidArgument, "A channel's name has 1 to ", kMostNameBytes,
         " bytes and no NUL, unlike '", name.c_str(), "', which has ", name.size(),
         ". Use a shorter name.");
  }
  const size_t most = options.shared_memory ? SharedQueue::kMostMessages : kMostMessages;
  if (options.capacity < 2 || options.capacity > most) {
    Fail(Code::kInvalidArgument, "Channel '", name, "' can hold from 2 to ", most,
         " messages, not ", options.capacity, ".");
  }
  if (options.device < 0) {
    Fail(Code::kInvalidArgument, "Channel '", name, "' cannot be on device ", options.device, ".");
  }
}

std::shared_ptr<Channel> MakeChannel(const ChannelOptions& options) {
  if (options.shared_memory) return std::make_shared<SharedChannel>(options);
  if (options.transport == Transport::kAcltdt) return std::make_shared<AclChannel>(options);
  return std::make_shared<ProcessChannel>(options);
}

}  // namespace

const std::vector<TypeInfo>& DataTypes() {
  static const auto& types = *new std::vector<TypeInfo>{
      {DataType::kFloat, "float32", 4, 1},  {DataType::kHalf, "float16", 2, 19},
      {DataType::kInt8, "int8", 1, 6},      {DataType::kInt32, "int32", 4, 3},
      {DataType::kUint8, "uint8", 1, 4},    {DataType::kInt16, "int16", 2, 5},
      {DataType::kUint16, "uint16", 2, 17}, {DataType::kUint32, "uint32", 4, 22},
      {DataType::kInt64, "int64", 8, 9},    {DataType::kUint64, "uint64", 8, 23},
      {DataType::kDouble, "float64", 8, 2}, {DataType::kBool, "bool", 1, 10}};
  return types;
}

const TypeInfo& InfoOf(DataType type) {
  for (const TypeInfo& info : DataTypes()) {
    if (info.type == type) return info;
  }
  Fail(Code::kInvalidArgument, "A channel carries numbers and bools, and no tensor of ACL's type ",
       static_cast<int>(type), ".");
}

Item Item::Allocate(DataType type, Dims dims) {
  Bytes bytes = Bytes::Allocate(BytesFor(type, dims));
  return {type, std::move(dims), std::move(bytes)};
}

void Item::ExpectType(DataType expected) const {
  if (type != expected) {
    Fail(Code::kInvalidArgument, "Expected a tensor of ", InfoOf(expected).name,
         " in a message, and got ", Describe(), ".");
  }
}

void Item::CheckSize() const {
  if (bytes.size != BytesFor(type, dims)) {
    Fail(Code::kInvalidArgument, "A message has ", bytes.size, " bytes for ", Describe(), ".");
  }
}

std::string Item::Describe() const {
  std::string text = std::string(InfoOf(type).name) + " [";
  for (size_t i = 0; i < dims.size(); ++i) text += (i == 0 ? "" : ", ") + std::to_string(dims[i]);
  return text + "]";
}

void Message::Check() const {
  if (kind == Kind::kTensors && items.empty()) {
    Fail(Code::kInvalidArgument, "A message needs at least one tensor.");
  }
  for (const Item& item : items) item.CheckSize();
}

std::shared_ptr<Channel> OpenChannel(const ChannelOptions& options) {
  CheckOptions(options);
  const bool on_card = options.transport == Transport::kAcltdt;
  const Place place = {options.transport, on_card ? options.device : options.scope, options.name};
  OpenChannels& open = OnePerProcess<OpenChannels>();
  std::lock_guard lock(open.opening);
  if (open.ends.Find(place) != nullptr) {
    Fail(Code::kFailedPrecondition, "Channel '", options.name, "' is in use",
         on_card ? ": two open sessions cannot share a card's channel. Close the other session "
                   "first, or pass init(swap='in_step')."
                 : ". Give each channel a name of its own.");
  }
  const std::shared_ptr<Channel> channel = MakeChannel(options);
  open.ends.Put(place, channel);
  // An op that waits has the channel too, and must not wait on for an end that is gone.
  return {channel.get(), [owned = channel, place](Channel*) mutable {
            owned->Close("Channel '" + std::get<2>(place) + "' was closed by the host.");
            OpenChannels& open = OnePerProcess<OpenChannels>();
            std::lock_guard lock(open.opening);
            open.ends.Take(place);
            owned.reset();
          }};
}

std::shared_ptr<Channel> FindInProcess(int64_t scope, const std::string& name) {
  auto channel = OnePerProcess<OpenChannels>().ends.Find({Transport::kProcess, scope, name});
  if (channel == nullptr) {
    Fail(Code::kFailedPrecondition, "Channel '", name, "' is not open: planner ", scope,
         " has ended with its session, or never had it. Run the step in an open session.");
  }
  return channel;
}

}  // namespace mxrec::channels
