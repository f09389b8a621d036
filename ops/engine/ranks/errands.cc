#include "engine/ranks/errands.h"

#include <unordered_map>

#include "engine/base/error.h"
#include "engine/base/fork.h"
#include "engine/base/stages.h"
#include "engine/ranks/tokens.h"

namespace mxrec {
namespace {

// An op gives up its thread after kPatience if other ranks wait in another exchange, whose op may
// need that thread. That costs some milliseconds, so for a rank that is only slow it waits several
// times.
constexpr std::chrono::milliseconds kPatience{5};
constexpr int kMostWaits = 10;

struct Errands {
  ForkSafeMutex mutex;
  int64_t numbers = 0;
  std::unordered_map<int64_t, std::weak_ptr<Errand>> live;
};

// Never destroyed: a session may close while the process exits.
Errands& TheErrands() {
  static auto* errands = new Errands;
  return *errands;
}

}  // namespace

std::shared_ptr<Errand> Errand::Make(std::string name, std::string form,
                                     std::vector<Column> columns, int64_t token) {
  const std::shared_ptr<Errand> errand(new Errand);
  errand->token_ = token;
  errand->began_ = Now();
  errand->name_ = std::move(name);
  errand->form_ = std::move(form);
  errand->columns_ = std::move(columns);
  std::lock_guard<ForkSafeMutex> lock(TheErrands().mutex);
  errand->number_ = ++TheErrands().numbers;
  TheErrands().live[errand->number_] = errand;
  return errand;
}

std::shared_ptr<Errand> Errand::Find(int64_t number) {
  std::lock_guard<ForkSafeMutex> lock(TheErrands().mutex);
  const auto entry = TheErrands().live.find(number);
  if (entry != TheErrands().live.end()) {
    if (auto errand = entry->second.lock()) return errand;
  }
  Fail(Code::kFailedPrecondition, "Exchange ", number, " belongs to a run that has ended.");
}

Errand::~Errand() {
  std::lock_guard<ForkSafeMutex> lock(TheErrands().mutex);
  TheErrands().live.erase(number_);
}

const std::shared_ptr<Exchange>& Errand::exchange() {
  if (!exchange_) {
    ClaimToken(token_);
    exchange_ = TheExchanges().Start(name_, form_, std::move(columns_));
  }
  return exchange_;
}

bool Errand::Try() {
  if (IsWithdrawalDue()) return false;
  for (int waits = 1; !TheExchanges().Await(*exchange(), kPatience); ++waits) {
    if (waits == kMostWaits || !TheExchanges().StartedElsewhere().empty() ||
        TheExchanges().HasLetterOlderThan(kPatience)) {
      return false;
    }
  }
  // Python polls rarely while no letters come. Leaving the errand to it wakes its thread.
  return !TheExchanges().HasLetterOlderThan(kPatience);
}

std::vector<Gathered> Errand::TakeResult() {
  RecordStage(Stage::kExchange, began_);
  return TheExchanges().TakeResult(*exchange());
}

}  // namespace mxrec
