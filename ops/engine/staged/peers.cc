#include "engine/staged/peers.h"

#include <algorithm>
#include <thread>

#include "engine/base/stages.h"
#include "engine/base/weak_registry.h"
#include "engine/ranks/pending_exchange.h"

namespace mxrec::staged {
namespace {

constexpr std::chrono::microseconds kLongestSleep{2000};
constexpr int kWaitOverSleep = 32;

auto& slow_waits = *new WeakRegistry<SlowWait>;

struct SharedProgress {
  ForkSafeMutex mutex;
  CardProgress progress;
};

template <typename Change>
CardProgress ChangeProgress(const Change& change) {
  SharedProgress& shared = OnePerProcess<SharedProgress>();
  std::lock_guard lock(shared.mutex);
  change(shared.progress);
  return shared.progress;
}

}  // namespace

SlowWait::SlowWait(std::string name, std::shared_ptr<Exchange> exchange)
    : name_(std::move(name)), exchange_(std::move(exchange)), began_(Now()) {}

std::vector<std::shared_ptr<SlowWait>> SlowWait::All() {
  std::vector<std::shared_ptr<SlowWait>> all = slow_waits.All();
  const auto is_ending = [](const auto& wait) { return wait->is_ending_.load(); };
  all.erase(std::remove_if(all.begin(), all.end(), is_ending), all.end());
  return all;
}

void SlowWait::End(std::optional<std::string> error) {
  if (is_ending_.exchange(true)) return;
  error_ = std::move(error);
  has_ended_ = true;
}

void SlowWait::Await(Exchanges& exchanges, const std::string& name,
                     const std::shared_ptr<Exchange>& exchange,
                     const std::atomic<bool>& is_closing) {
  StageTimer timer(Stage::kExchange);
  if (exchanges.Await(*exchange, kPatience)) return;
  const auto wait = std::make_shared<SlowWait>(name, exchange);
  slow_waits.Add(wait);
  while (!exchanges.Await(*exchange, {})) {
    if (wait->has_ended_ && !wait->error_) throw InputEnded();
    if (wait->has_ended_) Fail(Code::kFailedPrecondition, *wait->error_);
    if (is_closing) Fail(Code::kFailedPrecondition, "The session was closed during a step.");
    const std::chrono::nanoseconds waited(Now() - wait->began_);
    std::this_thread::sleep_for(
        std::min<std::chrono::nanoseconds>((kPatience + waited) / kWaitOverSleep, kLongestSleep));
  }
}

CardProgress CardProgress::Current() {
  return ChangeProgress([](CardProgress&) {});
}

void CardProgress::BeginStep(int64_t barriers) {
  ChangeProgress([=](CardProgress& progress) {
    const auto [before, steps, updates] = progress.reached;
    progress = {{barriers, before == barriers ? steps + 1 : 1, 0}, true};
  });
}

void CardProgress::CountUpdate() {
  ChangeProgress([](CardProgress& progress) { ++std::get<2>(progress.reached); });
}

void CardProgress::EndStep() {
  ChangeProgress([](CardProgress& progress) { progress.is_in_step = false; });
}

}  // namespace mxrec::staged
