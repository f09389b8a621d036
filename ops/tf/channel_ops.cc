// A step's end of its channels: in the process, on the emulated card, and in shared memory.
//
// A `spec` says what a message must hold: for each tensor its type, its rank or -1, and its
// lengths, of which -1 allows any. A `timeout` is in milliseconds.

#include "engine/channels/emulated_card.h"
#include "engine/channels/process_channel.h"
#include "engine/channels/shared_channel.h"
#include "engine/channels/swap_tables.h"
#include "tf/kernel.h"

namespace mxrec::tf {
namespace {

using channels::Item;
using channels::Message;
using channels::Timeout;

constexpr auto kOutOfRange = static_cast<Code>(11);
constexpr int kMostSwappedTables = 6;
constexpr int64_t kSwapStatuses = 48;

Timeout TimeoutOf(int64_t milliseconds) {
  return Timeout(std::clamp<int64_t>(milliseconds, 0, int64_t{1} << 40));
}

// It shares the tensors' memory, which TensorFlow does not reuse while the message has them.
Message MessageOfInputs(Context& context, int first) {
  Message message;
  for (int index = first; index < context.inputs(); ++index) {
    const auto tensor = std::make_shared<Tensor>(context.input(index));
    const int type = Api().TensorType(tensor->get());
    const auto& all = channels::DataTypes();
    const auto info = std::find_if(all.begin(), all.end(),
                                   [&](const auto& each) { return each.tensorflow == type; });
    if (info == all.end()) {
      Fail(Code::kInvalidArgument, "A channel carries numbers and bools, and no tensor of type ",
           type, ".");
    }
    message.items.push_back(
        {info->type, tensor->shape(),
         Bytes::Lent(Api().TensorData(tensor->get()), tensor->size() * info->bytes, tensor)});
  }
  return message;
}

bool MeetsSpec(const Item& item, const int64_t*& spec, const int64_t* end) {
  if (end - spec < 2 || spec[0] != channels::InfoOf(item.type).tensorflow) return false;
  const int64_t rank = spec[1];
  spec += 2;
  if (rank < 0) return true;
  if (rank != static_cast<int64_t>(item.dims.size()) || end - spec < rank) return false;
  return std::all_of(item.dims.begin(), item.dims.end(), [&](int64_t length) {
    const int64_t wanted = *spec++;
    return wanted < 0 || wanted == length;
  });
}

void OutputMessage(Context& context, const std::string& name, const Tensor& spec,
                   const Message& message) {
  if (message.kind == Message::Kind::kEndOfSequence) {
    Fail(kOutOfRange, "End of sequence on channel '", name, "'.");
  }
  if (message.kind == Message::Kind::kAbnormal) Fail(message.code, message.text);
  const int count = static_cast<int>(message.items.size());
  if (count != context.outputs()) {
    Fail(Code::kInvalidArgument, "A message on channel '", name, "' has ", count,
         " tensors, and the op that reads it declares ", context.outputs(), ".");
  }
  const int64_t *next = spec.data<int64_t>(), *end = next + spec.size();
  for (int index = 0; index < count; ++index) {
    const Item& item = message.items[index];
    if (!MeetsSpec(item, next, end)) {
      Fail(Code::kInvalidArgument, "Tensor ", index, " of a message on channel '", name, "' is ",
           item.Describe(), ", and the op that reads it declares another type or shape.");
    }
    const channels::TypeInfo& info = channels::InfoOf(item.type);
    context.output_bytes(index, info.tensorflow, info.bytes, item.dims, item.bytes);
  }
}

[[noreturn]] void FailWaiting(const char* what, const std::string& name, Timeout timeout) {
  Fail(Code::kDeadlineExceeded, "The step waited ", timeout.count() / 1000.0, " s for ", what,
       " channel '", name,
       "'. The host's side has stalled: look for a slow disk or a stalled rank, "
       "or raise init's peer_timeout_seconds.");
}

template <typename Kind>
std::shared_ptr<Kind> ChannelOfKind(Context& context, int name) {
  const std::string text = context.input(name).text();
  const auto channel = std::dynamic_pointer_cast<Kind>(
      channels::FindInProcess(context.input(0).scalar<int64_t>(), text));
  if (channel == nullptr) {
    Fail(Code::kInvalidArgument, "The host and the step disagree on whether channel '", text,
         "' is in shared memory.");
  }
  return channel;
}

void ChannelGet(Context& context) {
  const std::string name = context.input(1).text();
  const Timeout timeout = TimeoutOf(context.input(2).scalar<int64_t>());
  const auto message = ChannelOfKind<channels::Channel>(context, 1)->Receive(timeout);
  if (!message) FailWaiting("a message on", name, timeout);
  OutputMessage(context, name, context.input(3), *message);
}

void ChannelPut(Context& context) {
  const Timeout timeout = TimeoutOf(context.input(2).scalar<int64_t>());
  if (!ChannelOfKind<channels::Channel>(context, 1)->Send(MessageOfInputs(context, 3), timeout)) {
    FailWaiting("room on", context.input(1).text(), timeout);
  }
}

void ChannelCall(Context& context) {
  const std::string name = context.input(2).text();
  const Timeout timeout = TimeoutOf(context.input(3).scalar<int64_t>());
  const auto reply = ChannelOfKind<channels::ProcessChannel>(context, 1)
                         ->Call(MessageOfInputs(context, 5),
                                *ChannelOfKind<channels::Channel>(context, 2), timeout);
  if (!reply) FailWaiting("a reply on", name, timeout);
  OutputMessage(context, name, context.input(4), *reply);
}

void QueueAddresses(Context& context) {
  const auto channel = ChannelOfKind<channels::SharedChannel>(context, 1);
  *context.output<int64_t>(0, {}) = channel->address();
  *context.output<int64_t>(1, {}) = channel->idle_address();
}

channels::RowList RowListOf(const Tensor& rows) {
  return {rows.data<int64_t>(), static_cast<int64_t>(rows.size())};
}

void RmaSwap(Context& context) {
  const int first = 5;
  if (context.inputs() - first > kMostSwappedTables) {
    Fail(Code::kInvalidArgument, "A swap takes at most ", kMostSwappedTables, " tables.");
  }
  const Shape shape = context.input(first).shape();
  if (shape.size() != 2) Fail(Code::kInvalidArgument, "A swapped table must be a matrix.");
  channels::SwappedTables tables{{}, shape[0], shape[1]};
  for (int index = first; index < context.inputs(); ++index) {
    const Tensor table = context.input(index);
    if (table.shape() != shape) {
      Fail(Code::kInvalidArgument, "The tables of one swap must have one shape.");
    }
    tables.tables.push_back(table.data<float>());
  }
  const auto swap_in = channels::SharedQueue::At(context.input(2).scalar<int64_t>());
  const auto swap_out = channels::SharedQueue::At(context.input(3).scalar<int64_t>());
  channels::SwapTables(tables, RowListOf(context.input(0)), *swap_in, RowListOf(context.input(1)),
                       *swap_out, TimeoutOf(context.input(4).scalar<int64_t>()));
  std::fill_n(context.output<int64_t>(0, {kSwapStatuses}), kSwapStatuses, 0);
}

// The first two inputs of an op of the emulated card: a channel's name, and then the device and
// the timeout.
struct CardCall {
  std::string name;
  int32_t device;
  Timeout timeout;

  explicit CardCall(Context& context) : name(context.input(0).text()) {
    const Tensor settings = context.input(1);
    settings.ExpectSize(2, "the settings of a card's channel");
    const int64_t* values = settings.data<int64_t>();
    device = static_cast<int32_t>(values[0]);
    timeout = TimeoutOf(values[1]);
  }
};

void CardGetNext(Context& context) {
  const CardCall call(context);
  OutputMessage(context, call.name, context.input(2),
                channels::ReadAsCard(call.device, call.name, call.timeout));
}

void CardOutfeedEnqueue(Context& context) {
  const CardCall call(context);
  channels::WriteAsCard(call.device, call.name, MessageOfInputs(context, 2), call.timeout);
}

// A host op, which creates its channel and keeps it as long as the session.
void OutfeedDequeue(Context& context) {
  const CardCall call(context);
  KernelState& state = context.state();
  std::unique_lock lock(state.mutex);
  if (state.owned == nullptr) {
    state.owned = channels::OpenChannel({channels::Transport::kAcltdt, call.name,
                                         channels::Direction::kToHost, 3, call.device, 0, false});
  }
  const auto channel = std::static_pointer_cast<channels::Channel>(state.owned);
  lock.unlock();
  const auto message = channel->Receive(call.timeout);
  if (!message) {
    Fail(Code::kDeadlineExceeded, "outfeed_dequeue_op waited ", call.timeout.count() / 1000.0,
         " s, and the emulated card sent nothing on channel '", call.name,
         "'. MXREC_EMULATE_TIMEOUT sets the wait.");
  }
  OutputMessage(context, call.name, context.input(2), *message);
}

void RefuseHuaweiSwap(Context&) {
  Fail(Code::kFailedPrecondition,
       "RmaSwapMultiTables was left on the host, so CANN has not found Huawei's kernel for it. "
       "Check with `mx-rec doctor`, or pass init(use_shm_swap=False).");
}

const bool kChannelOpsRegistered[] = {
    StatefulOp<ChannelGet>("MxRecChannelGet",
                           {"planner: int64", "channel: uint8", "timeout: int64", "spec: int64"},
                           {"message: U"}),
    StatefulOp<ChannelPut>("MxRecChannelPut",
                           {"planner: int64", "channel: uint8", "timeout: int64", "message: T"},
                           {}),
    StatefulOp<ChannelCall>("MxRecChannelCall",
                            {"planner: int64", "channel: uint8", "reply_channel: uint8",
                             "timeout: int64", "spec: int64", "request: T"},
                            {"reply: U"}),
    StatefulOp<QueueAddresses>("MxRecQueueAddresses", {"planner: int64", "channel: uint8"},
                               {"queue: int64", "idle_queue: int64"}),
    StatefulOp<RmaSwap>("MxRecRmaSwap",
                        {"swap_in_index: int64", "swap_out_index: int64", "shm_swap_in: int64",
                         "shm_swap_out: int64", "timeout: int64", "tables: N * float"},
                        {"statuses: int64"}),
    StatefulOp<CardGetNext>("MxRecCardGetNext",
                            {"channel: uint8", "settings: int64", "spec: int64"}, {"message: U"}),
    StatefulOp<CardOutfeedEnqueue>("MxRecCardOutfeedEnqueue",
                                   {"channel: uint8", "settings: int64", "message: T"}, {}),
    StatefulOp<OutfeedDequeue>("MxRecOutfeedDequeue",
                               {"channel: uint8", "settings: int64", "spec: int64"},
                               {"message: U"}),
};

}  // namespace

// Declares the op whose kernel Huawei installs in CANN. Rec SDK's own library declares it too, and
// a second declaration would abort the process, so Python asks for it only if there is none.
extern "C" [[gnu::visibility("default")]] bool MxrecDeclareHuaweiSwap() {
  return RegisterOp(
      "RmaSwapMultiTables", true,
      {"swap_in_index: int64", "swap_out_index: int64", "table_a: float", "table_b: float",
       "table_c: float", "table_d: float", "table_e: float", "table_f: float"},
      {"output: int64"}, Compute<RefuseHuaweiSwap>,
      {"table_num: int", "shm_swap_in: string", "shm_swap_out: string"});
}

}  // namespace mxrec::tf
