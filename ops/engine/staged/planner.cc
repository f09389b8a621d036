#include "engine/staged/planner.h"

#include <pthread.h>
#include <unistd.h>

#include <algorithm>
#include <utility>

#include "engine/base/parallel.h"
#include "engine/base/stages.h"
#include "engine/base/warning.h"

namespace mxrec::staged {
namespace {

using channels::Direction;
using channels::Item;
using channels::Message;

constexpr channels::Timeout kListenFor{1000};
constexpr size_t kItemsOfMember = 4;
// MPI has no wait that sleeps. Each pause between two looks for the peers' guesses is a little
// longer.
constexpr std::chrono::microseconds kFirstPause{100}, kLastPause{50'000};

struct LastError {
  ForkSafeMutex mutex;
  std::optional<Failure> error;
};

void ExpectItems(const Message& request, size_t count) {
  if (request.items.size() == count) return;
  Fail(Code::kInvalidArgument, "A request to a planner has ", request.items.size(),
       " tensors, where it needs ", count, ".");
}

template <typename T>
Bytes BytesIn(const Item& item) {
  item.data<T>();  // Throws for another type.
  return item.bytes;
}

const int64_t* NumbersIn(const Item& item, size_t count) {
  if (item.size() == count) return item.data<int64_t>();
  Fail(Code::kInvalidArgument, "A request to a planner has ", item.Describe(),
       ", where it needs int64 [", count, "].");
}

[[noreturn]] void RefuseUpdate(const Member& member) {
  Fail(Code::kFailedPrecondition, "Table '", member.table().config().name,
       "' refused an update, because the cache rows now belong to another step. Run one training "
       "step at a time, with the lookup and its update in the same Session.run.");
}

Item Number(int64_t value) { return Item::Of(std::vector{value}); }

}  // namespace

std::optional<Failure> TakePlannerError() {
  LastError& last = OnePerProcess<LastError>();
  std::lock_guard lock(last.mutex);
  return std::exchange(last.error, std::nullopt);
}

std::shared_ptr<Planner> Planner::Start(PlannerSpec spec,
                                        std::vector<std::shared_ptr<Table>> tables,
                                        Exchanges* exchanges) {
  if (tables.empty() || tables.size() != spec.sizes.size()) {
    Fail(Code::kInvalidArgument, "Planner '", spec.prefix, "' has ", spec.sizes.size(),
         " members, and was given ", tables.size(), " tables.");
  }
  for (auto table = tables.begin(); table != tables.end(); ++table) {
    if (std::find(tables.begin(), table, *table) == table) continue;
    Fail(Code::kInvalidArgument, "Planner '", spec.prefix, "' was given table '",
         (*table)->config().name, "' twice.");
  }
  const std::shared_ptr<Planner> planner(new Planner(std::move(spec), std::move(tables), exchanges),
                                         [process = getpid()](Planner* made) {
                                           if (process == getpid()) delete made;
                                         });
  planner->worker_ = std::thread(&Planner::Work, planner.get());
  planner->listener_ = std::thread(&Planner::Listen, planner.get());
  return planner;
}

Planner::Planner(PlannerSpec spec, std::vector<std::shared_ptr<Table>> tables, Exchanges* exchanges)
    : spec_(std::move(spec)),
      number_(NewTicket()),
      request_(spec_.Open("request", Direction::kToHost, number_)),
      go_(spec_.Open("go", Direction::kToDevice, number_)),
      ack_(spec_.Open("ack", Direction::kToDevice, number_)),
      lookup_(spec_.Open("lookup", Direction::kToDevice, number_)),
      exchanges_(exchanges) {
  std::vector<const TableConfig*> configs;
  for (size_t m = 0; m < tables.size(); ++m) {
    members_.push_back(std::make_unique<Member>(spec_, m, tables[m], number_));
    hints_.push_back(std::make_unique<HintQueue>(*tables[m], [this] { Wake(); }));
    configs.push_back(&tables[m]->config());
  }
  if (spec_.peers) router_.emplace(spec_, std::move(configs), *exchanges, number_, is_closing_);
}

Planner::~Planner() {
  is_closing_ = true;
  Wake();
  const std::string reason =
      "The planner of this step has stopped, because its session was closed.";
  request_->Close(reason);
  // The members first settle a step that was cut short, for which they need their channels.
  if (listener_.joinable()) listener_.join();
  if (worker_.joinable()) worker_.join();
  if (is_card_with_peers()) CardProgress::EndStep();
  hints_.clear();
  members_.clear();
  Close(reason);
}

void Planner::Close(const std::string& reason) {
  for (const auto& channel : {request_, go_, ack_, lookup_}) channel->Close(reason);
}

void Planner::Report(Code code, const std::string& text) const {
  if (spec_.transport != channels::Transport::kAcltdt) return;
  Warn("A step has failed on the host: ", text);
  LastError& last = OnePerProcess<LastError>();
  std::lock_guard lock(last.mutex);
  last.error = {code, text};
}

template <typename Action>
void Planner::ForEachMember(const Action& action) {
  if (members_.size() == 1) return action(0);
  std::vector<std::function<void()>> tasks;
  for (size_t m = 0; m < members_.size(); ++m) tasks.push_back([&action, m] { action(m); });
  RunAll(tasks);
}

// Answering the device.

void Planner::Listen() {
  pthread_setname_np(pthread_self(), "mxrec-planner");
  try {
    while (!is_closing_) {
      if (const std::optional<Message> request = request_->Receive(kListenFor)) Answer(*request);
    }
  } catch (const std::exception&) {
    if (is_closing_) return;
    // A channel has failed, so no step can be served again.
    const Failure error = Failure::Current();
    const std::string reason = "Planner '" + spec_.prefix + "' has stopped. " + error.text +
                               " Open a new session, and restore the last checkpoint.";
    Report(error.code, reason);
    for (const auto& channel : {go_, ack_}) {
      try {
        channel->Send(Message::Abnormal(error.code, reason), {});
      } catch (const std::exception&) {
        // Then the step ends at its own timeout.
      }
    }
    Close(reason);
  }
}

void Planner::Answer(const Message& request) {
  if (request.kind != Message::Kind::kTensors || request.items.empty()) return;
  const int64_t received_at = Now();
  std::lock_guard turn(turn_);
  channels::Channel* reply = go_.get();
  try {
    const int64_t* header = NumbersIn(request.items[0], 4);
    if (header[0] == kSwapped || header[0] == kUpdated) reply = ack_.get();
    if (header[0] == kNoise) reply = &MirroredMember(header[1]).noise();
    switch (header[0]) {
      case kBegin:
        return Begin(request, received_at);
      case kSwapped:
        return Swapped(header[2], header[3]);
      case kNoise:
        return SendNoise(header, request);
      case kUpdated:
        return Updated(header, request);
      default:
        Fail(Code::kInvalidArgument, "A planner has no request number ", header[0], ".");
    }
  } catch (const InputEnded&) {
    // No member has begun, and no rank's guess is spent.
    if (request_->Size() == 0) spec_.Send(*go_, Message::EndOfSequence());
  } catch (const std::exception&) {
    const Failure error = Failure::Current();
    AbandonStep();
    Report(error.code, error.text);
    if (request_->Size() == 0 || reply != go_.get()) {
      spec_.Send(*reply, Message::Abnormal(error.code, error.text));
    }
  }
}

void Planner::Begin(const Message& request, int64_t received_at) {
  ExpectItems(request, 1 + kItemsOfMember * members_.size());
  std::vector<BatchId> batches;
  std::vector<BatchKeys> keys;
  for (size_t m = 0; m < members_.size(); ++m) {
    const Item* items = &request.items[1 + kItemsOfMember * m];
    const BatchId batch = *NumbersIn(items[0], 1);
    batches.push_back(batch != 0 ? batch : NewBatchId());
    keys.emplace_back(BytesIn<Key>(items[1]), BytesIn<int32_t>(items[2]),
                      BytesIn<int64_t>(items[3]));
    hints_[m]->Use(keys[m]);
  }
  step_ = 0;
  has_swapped_ = may_send_ = false;
  go_->Clear();
  ack_->Clear();
  const int64_t sentinel = request.items[0].data<int64_t>()[1];
  const bool was_ready =
      router_ ? BeginWithPeers(batches, keys, sentinel) : BeginMembers(batches, keys);
  SendLookup();
  step_ = sequence_;
  RecordStage(Stage::kPlanner, received_at, !was_ready);
  // A run that has given up waiting must not leave its go for the one that has come since.
  if (request_->Size() == 0) spec_.Send(*go_, Message::Of({Number(step_)}));
}

// Returns whether all were planned ahead.
bool Planner::BeginMembers(const std::vector<BatchId>& batches,
                           const std::vector<BatchKeys>& keys) {
  std::vector<std::function<void()>> late;
  std::atomic<bool> were_ready{true};
  for (size_t m = 0; m < members_.size(); ++m) {
    const auto begin = [&, m] {
      if (!members_[m]->Begin(batches[m], keys[m])) were_ready = false;
    };
    if (members_[m]->SharesCounts() || members_[m]->IsReadyFor(batches[m], keys[m])) {
      begin();
    } else {
      late.push_back(begin);
    }
  }
  if (!late.empty()) RunAll(late);
  return were_ready;
}

bool Planner::BeginWithPeers(const std::vector<BatchId>& batches, const std::vector<BatchKeys>& own,
                             int64_t sentinel) {
  if (is_card_with_peers()) CardProgress::EndStep();
  const Router::Agreed agreed = router_->Begin(own, sentinel, [&](const Routed& routed) {
    for (size_t m = 0; m < members_.size(); ++m) {
      if (!members_[m]->IsReadyFor(batches[m], routed.owned[m])) return false;
    }
    return true;
  });
  if (is_card_with_peers()) CardProgress::BeginStep(exchanges_->barriers());
  routed_ = agreed.routed;
  if (agreed.are_all_ready) return BeginMembers(batches, agreed.keys);
  std::optional<Failure> failure;
  try {
    BeginMembers(batches, agreed.keys);
  } catch (const std::exception&) {
    failure = Failure::Current();
  }
  router_->AgreeOnPlans(failure);
  return false;
}

// Unless the channel has these plans already.
void Planner::SendLookup() {
  int64_t plans = 0;
  for (const auto& member : members_) plans += member->plans_made();
  if (plans == plans_on_lookup_ && routed_ == routed_on_lookup_) return;
  std::vector<Item> items = {Number(++sequence_)};
  for (const auto& member : members_) {
    items.insert(items.end(), member->lookup().begin(), member->lookup().end());
  }
  if (routed_) items.insert(items.end(), routed_->splits.begin(), routed_->splits.end());
  lookup_->Clear();
  spec_.Send(*lookup_, Message::Of(std::move(items)));
  plans_on_lookup_ = plans;
  routed_on_lookup_ = routed_;
}

void Planner::Swapped(int64_t go, int64_t lookup) {
  if (step_ == 0 || has_swapped_ || go != step_ || lookup != step_) {
    Fail(Code::kFailedPrecondition, "Planner '", spec_.prefix,
         "' refused a step that read what was sent for another: an earlier run was cancelled, or "
         "two run at once. Nothing is lost. Run one training step at a time, and go on.");
  }
  for (const auto& member : members_) member->Swapped();
  has_swapped_ = may_send_ = true;
  has_caught_up_ = false;
  spec_.Send(*ack_, Message::Of({Number(step_)}));
  Wake();
}

Member& Planner::MirroredMember(int64_t index) {
  if (spec_.mode == Mode::kMirror && static_cast<size_t>(index) < members_.size()) {
    return *members_[index];
  }
  Fail(Code::kInvalidArgument, "Planner '", spec_.prefix, "' keeps no mirror of a member ", index,
       ".");
}

void Planner::SendNoise(const int64_t* header, const Message& request) {
  ExpectItems(request, 2);
  Member& member = MirroredMember(header[1]);
  if (!IsUpdating(header[2])) RefuseUpdate(member);
  member.SendNoise(request.items[1]);
}

void Planner::Updated(const int64_t* header, const Message& request) {
  ExpectItems(request, 2);
  Member& member = MirroredMember(header[1]);
  if (!IsUpdating(header[2])) {
    member.Overwritten(request.items[1]);
    RefuseUpdate(member);
  }
  member.Updated(header[3] != 0, request.items[1]);
  if (is_card_with_peers()) CardProgress::CountUpdate();
  spec_.Send(*ack_, Message::Of({Number(step_)}));
}

// Nothing more is sent until a step begins, since the run that failed may still be reading.
void Planner::AbandonStep() {
  if (is_card_with_peers()) CardProgress::EndStep();
  step_ = 0;
  has_swapped_ = may_send_ = false;
  for (const auto& member : members_) {
    try {
      member->Abandon();
    } catch (const std::exception&) {
      // For want of memory. Whoever takes the table's lock next tries again.
    }
  }
  go_->Clear();
}

// Working ahead.

void Planner::Wake() {
  std::lock_guard lock(wake_mutex_);
  is_woken_ = true;
  wake_.notify_all();
}

void Planner::WaitUntilIdle() {
  {
    std::lock_guard turn(turn_);
  }  // A request whose reply has come may have yet to call Wake.
  std::unique_lock lock(wake_mutex_);
  wake_.wait(lock, [&] { return !is_woken_ && !is_working_; });
}

void Planner::Work() {
  pthread_setname_np(pthread_self(), "mxrec-ahead");
  std::unique_lock lock(wake_mutex_);
  std::chrono::microseconds pause = kFirstPause;
  for (bool awaits_peers = false;; wake_.notify_all()) {
    const auto is_woken = [&] { return is_woken_; };
    awaits_peers ? void(wake_.wait_for(lock, pause, is_woken)) : wake_.wait(lock, is_woken);
    if (is_closing_) return;
    pause = std::exchange(is_woken_, false) ? kFirstPause : std::min(pause * 9 / 8, kLastPause);
    is_working_ = true;
    lock.unlock();
    try {
      awaits_peers = WorkAhead();
    } catch (const std::exception&) {
      // The step may never come. If it does, it meets the same error, and reports it.
      awaits_peers = false;
    }
    lock.lock();
    is_working_ = false;
  }
}

void Planner::GuessForPeers() {
  if (!router_->WantsGuess()) return;
  std::vector<BatchKeys> own;
  for (const auto& hints : hints_) {
    const std::optional<BatchKeys> guess = hints->Next();
    if (!guess) return;
    own.push_back(*guess);
  }
  router_->Guess(own);
}

// Returns whether it waits for the guesses of other ranks.
bool Planner::WorkAhead() {
  std::lock_guard turn(turn_);
  // While a step swaps, it would only delay that step's ack.
  if (!may_send_) return false;
  if (router_) GuessForPeers();
  if (router_) routed_ = router_->Ahead();
  const bool awaits_peers = router_ && router_->is_waiting();
  if (std::exchange(has_caught_up_, true) && awaits_peers) return true;

  StageTimer timer(Stage::kPlan);
  std::atomic<bool> are_planned{true};
  ForEachMember([&](size_t m) {
    Member& member = *members_[m];
    member.CatchUp();
    const std::optional<BatchKeys> next = hints_[m]->Next();
    std::optional<BatchKeys> guess = router_ ? std::nullopt : next;
    if (routed_) guess = routed_->owned[m];
    if (!guess || !member.PlanAhead(*guess)) are_planned = false;
    for (const BatchKeys& later : hints_[m]->TakeUnread()) {
      if (!next || !later.HasKeysOf(*next)) member.table().ReadAhead(later.keys(), later.size());
    }
  });
  if (are_planned) SendLookup();
  return awaits_peers;
}

}  // namespace mxrec::staged
