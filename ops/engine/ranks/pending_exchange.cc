#include "engine/ranks/pending_exchange.h"

#include "engine/base/error.h"
#include "engine/base/stages.h"
#include "engine/base/weak_registry.h"
#include "engine/ranks/sentinels.h"

namespace mxrec {
namespace {

constexpr int kMostWaits = 10;

auto& live_exchanges = *new WeakRegistry<PendingExchange>;

}  // namespace

bool MayWaitAgain(int waits_so_far) {
  return waits_so_far < kMostWaits && TheExchanges().StartedElsewhere().empty();
}

PendingExchange::PendingExchange(std::string name, std::string signature,
                                 std::vector<Column> columns, int64_t sentinel)
    : name_(std::move(name)),
      signature_(std::move(signature)),
      columns_(std::move(columns)),
      sentinel_(sentinel),
      began_(Now()) {}

int64_t PendingExchange::Register(const std::shared_ptr<PendingExchange>& pending) {
  return live_exchanges.Add(pending);
}

std::shared_ptr<PendingExchange> PendingExchange::Find(int64_t number) {
  if (auto pending = live_exchanges.Find(number)) return pending;
  Fail(Code::kFailedPrecondition, "Exchange ", number, " belongs to a run that has ended.");
}

const std::shared_ptr<Exchange>& PendingExchange::exchange() {
  if (!exchange_) {
    ConsumeSentinel(sentinel_);
    exchange_ = TheExchanges().Start(name_, signature_, std::move(columns_));
  }
  return exchange_;
}

bool PendingExchange::Try() {
  if (IsWithdrawalDue()) return false;
  for (int waits = 1; !TheExchanges().Await(*exchange(), kPatience); ++waits) {
    if (!MayWaitAgain(waits) || TheExchanges().HasMessageOlderThan(kPatience)) return false;
  }
  // Python polls rarely while no messages come. Leaving the exchange to it wakes its thread.
  return !TheExchanges().HasMessageOlderThan(kPatience);
}

std::vector<Gathered> PendingExchange::TakeResult() {
  RecordStage(Stage::kExchange, began_);
  return TheExchanges().TakeResult(*exchange());
}

}  // namespace mxrec
