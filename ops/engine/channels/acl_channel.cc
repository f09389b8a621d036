#include "engine/channels/acl_channel.h"

#include <cstring>

namespace mxrec::channels {
namespace {

constexpr Timeout kLongestAclWait{50};

// A sender destroys its items, and then the dataset. Received items go with theirs.
struct OwnedDataset {
  const Acl& acl;
  void* handle;
  std::vector<void*> items;

  explicit OwnedDataset(const Acl& library) : acl(library), handle(acl.acltdtCreateDataset()) {
    if (handle == nullptr) throw std::bad_alloc();
  }
  OwnedDataset(const OwnedDataset&) = delete;
  ~OwnedDataset() {
    for (void* item : items) acl.acltdtDestroyDataItem(item);
    acl.acltdtDestroyDataset(handle);
  }

  void Add(Message::Kind kind, const Item& item) {
    items.reserve(items.size() + 1);
    void* made = acl.acltdtCreateDataItem(
        static_cast<int>(kind), item.dims.empty() ? nullptr : item.dims.data(), item.dims.size(),
        static_cast<int>(item.type), item.bytes.size == 0 ? nullptr : item.bytes.data.get(),
        item.bytes.size);
    if (made == nullptr) Fail(Code::kInternal, "acltdt refused a tensor of ", item.Describe(), ".");
    items.push_back(made);
    Acl::Check(acl.acltdtAddDataItem(handle, made), "acltdtAddDataItem", "a message");
  }
};

Item ItemIn(const Acl& acl, void* received, const std::shared_ptr<void>& dataset) {
  Item item{static_cast<DataType>(acl.acltdtGetDataTypeFromItem(received)),
            Dims(acl.acltdtGetDimNumFromItem(received)),
            Bytes::Lent(acl.acltdtGetDataAddrFromItem(received),
                        acl.acltdtGetDataSizeFromItem(received), dataset)};
  if (!item.dims.empty()) {
    Acl::Check(acl.acltdtGetDimsFromItem(received, item.dims.data(), item.dims.size()),
               "acltdtGetDimsFromItem", "a message");
  }
  item.CheckSize();
  // Items lie end to end in their buffer, so one may be misaligned for its type.
  const char* data = item.bytes.data.get();
  if (data != nullptr && reinterpret_cast<uintptr_t>(data) % InfoOf(item.type).bytes == 0) {
    return item;
  }
  Item copy = Item::Allocate(item.type, item.dims);
  std::copy_n(data, item.bytes.size, copy.bytes.data.get());
  return copy;
}

}  // namespace

std::shared_ptr<void> DatasetOf(const Acl& acl, const Message& message) {
  message.Check();
  const auto dataset = std::make_shared<OwnedDataset>(acl);
  if (message.kind == Message::Kind::kTensors) {
    for (const Item& item : message.items) dataset->Add(message.kind, item);
  } else {
    dataset->Add(message.kind, {DataType::kBool, {}, {}});
  }
  return {dataset, dataset->handle};
}

std::shared_ptr<void> EmptyDataset(const Acl& acl) {
  const auto dataset = std::make_shared<OwnedDataset>(acl);
  return {dataset, dataset->handle};
}

Message MessageIn(const Acl& acl, const std::shared_ptr<void>& dataset) {
  Message message;
  for (size_t i = 0, count = acl.acltdtGetDatasetSize(dataset.get()); i < count; ++i) {
    void* item = acl.acltdtGetDataItem(dataset.get(), i);
    if (item == nullptr) Fail(Code::kInternal, "acltdt gave no item ", i, " of ", count, ".");
    const auto kind = static_cast<Message::Kind>(acl.acltdtGetTensorTypeFromItem(item));
    if (kind == Message::Kind::kEndOfSequence) return Message::EndOfSequence();
    if (kind != Message::Kind::kTensors) {
      return Message::Abnormal(Code::kInternal,
                               "The other end of a channel sent an abnormal message, which means "
                               "that it failed. Its log has the cause.");
    }
    message.items.push_back(ItemIn(acl, item, dataset));
  }
  return message;
}

AclChannel::AclChannel(const ChannelOptions& options)
    : acl_(Acl::Get()), device_(options.device), subject_("channel '" + options.name + "'") {
  acl_.SetDevice(device_);
  handle_ = acl_.acltdtCreateChannelWithCapacity(device_, options.name.c_str(), options.capacity);
  if (handle_ == nullptr) {
    Fail(Code::kFailedPrecondition, "acltdt did not create ", subject_, " on device ", device_,
         ". Another process or session may be using the card. CANN's log has the cause.");
  }
}

AclChannel::~AclChannel() { acl_.acltdtDestroyChannel(handle_); }

bool AclChannel::Retry(int busy, const char* function, Timeout timeout,
                       const std::function<int(int32_t)>& call) {
  using Clock = std::chrono::steady_clock;
  acl_.SetDevice(device_);
  const auto deadline = Clock::now() + timeout;
  do {
    const Timeout left = std::chrono::ceil<Timeout>(deadline - Clock::now());
    const int status = call(std::clamp(left, Timeout(0), kLongestAclWait).count());
    if (status != busy) {
      Acl::Check(status, function, subject_);
      return true;
    }
    CheckOpen();
  } while (Clock::now() < deadline);
  return false;
}

bool AclChannel::Send(const Message& message, Timeout timeout) {
  CheckOpen();
  const std::shared_ptr<void> dataset = DatasetOf(acl_, message);
  return Retry(Acl::kQueueFull, "acltdtSendTensor", timeout,
               [&](int32_t wait) { return acl_.acltdtSendTensor(handle_, dataset.get(), wait); });
}

// Each message gets a dataset of its own, since a second receive would overwrite the first.
std::optional<Message> AclChannel::Receive(Timeout timeout) {
  const std::shared_ptr<void> dataset = EmptyDataset(acl_);
  const auto receive = [&](int32_t wait) {
    return acl_.acltdtReceiveTensor(handle_, dataset.get(), wait);
  };
  if (!Retry(Acl::kQueueEmpty, "acltdtReceiveTensor", timeout, receive)) return std::nullopt;
  return MessageIn(acl_, dataset);
}

// By receiving, as Rec SDK does. That needs no acltdtCleanChannel, which it never calls.
void AclChannel::Clear() {
  acl_.SetDevice(device_);
  const std::shared_ptr<void> dataset = EmptyDataset(acl_);
  int status = 0;
  while (status == 0) status = acl_.acltdtReceiveTensor(handle_, dataset.get(), 0);
  if (status != Acl::kQueueEmpty) Acl::Check(status, "acltdtReceiveTensor", subject_);
}

size_t AclChannel::Size() {
  acl_.SetDevice(device_);
  size_t size = 0;
  Acl::Check(acl_.acltdtQueryChannelSize(handle_, &size), "acltdtQueryChannelSize", subject_);
  return size;
}

void AclChannel::Close(const std::string& reason) {
  std::lock_guard lock(mutex_);
  if (!closed_) closed_ = reason;
}

void AclChannel::CheckOpen() {
  std::lock_guard lock(mutex_);
  if (closed_) Fail(Code::kFailedPrecondition, *closed_);
}

}  // namespace mxrec::channels
