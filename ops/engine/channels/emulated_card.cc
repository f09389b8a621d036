#include "engine/channels/emulated_card.h"

#include "engine/channels/acl_channel.h"

namespace mxrec::channels {
namespace {

// The library's own codes.
constexpr int kNeverCreated = 1, kDestroyed = 2;

void MoveAsCard(const Acl& acl, const char* function, int32_t device, const std::string& name,
                void* dataset, Timeout timeout) {
  const auto wait = static_cast<int32_t>(std::min<int64_t>(timeout.count(), INT32_MAX));
  const int status = acl.Find<int(uint32_t, const char*, void*, int32_t)>(function)(
      device, name.c_str(), dataset, wait);
  const auto time_out = [&](const char* what, const char* cause) {
    Fail(Code::kDeadlineExceeded, "The emulated card waited ", timeout.count() / 1000.0, " s for ",
         what, "channel '", name, "' on device ", device, ". ", cause,
         " MXREC_EMULATE_TIMEOUT sets the wait.");
  };
  if (status == Acl::kQueueEmpty) time_out("a message on ", "The host has sent none.");
  if (status == Acl::kQueueFull) time_out("room on ", "The host does not receive from it.");
  if (status == kNeverCreated) {
    time_out("", "The host has not created it: initialize or restore the tables in this session.");
  }
  if (status == kDestroyed) {
    Fail(Code::kFailedPrecondition, "The host destroyed channel '", name,
         "' while the emulated card was waiting on it.");
  }
  Acl::Check(status, function, "channel '" + name + "'");
}

}  // namespace

Message ReadAsCard(int32_t device, const std::string& name, Timeout timeout) {
  const Acl& acl = Acl::Get();
  const std::shared_ptr<void> dataset = EmptyDataset(acl);
  MoveAsCard(acl, "emulatedCardRead", device, name, dataset.get(), timeout);
  return MessageIn(acl, dataset);
}

void WriteAsCard(int32_t device, const std::string& name, const Message& message, Timeout timeout) {
  const Acl& acl = Acl::Get();
  MoveAsCard(acl, "emulatedCardWrite", device, name, DatasetOf(acl, message).get(), timeout);
}

}  // namespace mxrec::channels
