#include "engine/staged/router.h"

#include <algorithm>
#include <thread>
#include <utility>

#include "engine/device/padding.h"
#include "engine/math/dedup.h"
#include "engine/ranks/owners.h"
#include "engine/ranks/sentinels.h"

namespace mxrec::staged {
namespace {

using channels::Item;

// What a rank tells at the start of a step. Each member's time follows.
enum Told { kPlannerNumber, kGuessHeld, kPlansStand, kFirstTime };

std::string SignatureOf(const PlannerSpec& spec) {
  std::string signature = "staged keys, padded to";
  for (const int64_t length : spec.peers->pad_to) signature += " " + std::to_string(length);
  return signature;
}

}  // namespace

Router::Router(const PlannerSpec& spec, std::vector<const TableConfig*> configs,
               Exchanges& exchanges, int64_t planner, const std::atomic<bool>& is_closing)
    : spec_(spec),
      configs_(std::move(configs)),
      exchanges_(exchanges),
      planner_(planner),
      is_closing_(is_closing),
      ranks_(exchanges.ranks()),
      signature_(SignatureOf(spec)) {}

Router::Outgoing Router::Arrange(const std::vector<BatchKeys>& own) const {
  Outgoing outgoing{own, {}, {}, {}};
  for (size_t m = 0; m < own.size(); ++m) {
    const Peers& peers = *spec_.peers;
    // A rank sends at least one key, so that padding has a row to gather.
    const bool is_empty = own[m].size() == 0;
    const Key* keys = is_empty ? &kNoKey : own[m].keys();
    const int32_t none = 0, *counts = is_empty ? &none : own[m].counts();
    const bool to_all = peers.pad_to[m] == Peers::kToAll;
    const OwnerOrder order(keys, is_empty ? 1 : own[m].size(), to_all ? 1 : ranks_,
                           to_all ? 0 : peers.pad_to[m]);
    const auto add_column = [&](const auto* values, auto padding) {
      const size_t n = values != nullptr ? order.size : 0;
      const Bytes bytes = Bytes::Allocate(n * sizeof(padding));
      if (n != 0) order.Arrange(values, padding, bytes.as<decltype(padding)>());
      outgoing.columns.push_back(
          to_all || n == 0 ? Column::ToAll(bytes, sizeof(padding), n, ranks_)
                           : Column::Split(bytes, sizeof(padding), order.sizes.data(), ranks_));
    };
    add_column(keys, kNoKey);
    add_column(configs_[m]->keeps_history() ? counts : nullptr, none);
    std::vector<int32_t> places = order.new_indices;
    places.resize(own[m].size());
    places.resize(PaddedLength(*configs_[m], own[m].padded_size(), peers.own_sizes[m]), -1);
    outgoing.sent.push_back(Item::Of(to_all ? std::vector(ranks_, order.sizes[0]) : order.sizes));
    outgoing.places.push_back(Item::Of(places));
  }
  return outgoing;
}

std::shared_ptr<const Routed> Router::Merge(const Outgoing& outgoing, Exchange& exchange) const {
  thread_local Dedup dedup;
  const std::vector<Gathered> columns = exchanges_.TakeResult(exchange);
  const auto routed = std::make_shared<Routed>();
  for (size_t m = 0; m < outgoing.own.size(); ++m) {
    const Gathered &keys = columns[2 * m], &counts = columns[2 * m + 1];
    const Item inverse = Item::Allocate<int32_t>({static_cast<int64_t>(keys.rows())});
    const int32_t* indices = inverse.data<int32_t>();
    dedup.Begin(keys.rows());
    dedup.Add(keys.Join().as<Key>(), keys.rows(), inverse.data<int32_t>());
    std::vector<int32_t> sums, received;
    if (counts.rows() == keys.rows()) {
      const int32_t* given = counts.Join().as<int32_t>();
      sums.resize(dedup.size());
      for (size_t i = 0; i < keys.rows(); ++i) {
        int32_t& sum = sums[indices[i]];
        if (__builtin_add_overflow(sum, given[i], &sum)) sum = INT32_MAX;
      }
    }
    for (const Column::Piece& piece : keys.pieces) received.push_back(piece.rows);
    routed->owned.emplace_back(Shared(std::vector(dedup.keys(), dedup.keys() + dedup.size())),
                               Shared(std::move(sums)));
    routed->splits.insert(routed->splits.end(),
                          {outgoing.sent[m], Item::Of(received), inverse, outgoing.places[m]});
  }
  return routed;
}

// Guessing.

void Router::DropVoidGuess() {
  if (guess_ && guess_->barriers != exchanges_.barriers()) guess_.reset();
}

bool Router::WantsGuess() {
  DropVoidGuess();
  return !ahead_name_.empty() && !guess_;
}

void Router::Guess(const std::vector<BatchKeys>& own) {
  Outgoing outgoing = Arrange(own);
  const auto exchange = exchanges_.Start(ahead_name_, signature_, outgoing.columns);
  guess_ = Guessed{std::move(outgoing), exchanges_.StateOf(*exchange).barriers, exchange, nullptr};
}

std::shared_ptr<const Routed> Router::Ahead() {
  DropVoidGuess();
  if (!is_waiting()) return guess_ ? guess_->routed : nullptr;
  if (exchanges_.Await(*guess_->exchange, {})) {
    guess_->routed = Merge(guess_->outgoing, *std::exchange(guess_->exchange, nullptr));
  } else if (const ExchangeState state = exchanges_.StateOf(*guess_->exchange);
             state.withdrawn_by >= 0 || state.differing_rank >= 0) {
    guess_->exchange = nullptr;
  }
  return guess_->routed;
}

bool Router::Holds(const std::vector<BatchKeys>& own) const {
  if (!guess_ || (!guess_->exchange && !guess_->routed)) return false;
  const Peers& peers = *spec_.peers;
  for (size_t m = 0; m < own.size(); ++m) {
    const BatchKeys& guessed = guess_->outgoing.own[m];
    const size_t length = PaddedLength(*configs_[m], own[m].padded_size(), peers.own_sizes[m]);
    if (length != guess_->outgoing.places[m].size()) return false;
    if (!guessed.HasKeysOf(own[m])) return false;
    if (configs_[m]->keeps_history() && !guessed.HasCountsOf(own[m])) return false;
  }
  return true;
}

// A step.

std::vector<int64_t> Router::Tell(const std::string& name, std::vector<int64_t> numbers,
                                  std::optional<Failure>* failure) {
  const std::string text = *failure ? (*failure)->text : "";
  const int32_t code = *failure ? static_cast<int32_t>((*failure)->code) : 0;
  const size_t count = numbers.size();
  const auto exchange = exchanges_.Start(
      name, signature_,
      {Column::ToAll(Shared(std::move(numbers)), sizeof(int64_t), count, ranks_),
       Column::ToAll(Shared(std::vector{code}), sizeof(code), 1, ranks_),
       Column::ToAll(Shared(std::vector(text.begin(), text.end())), 1, text.size(), ranks_)});
  SlowWait::Await(exchanges_, spec_.peers->name, exchange, is_closing_);
  const std::vector<Gathered> told = exchanges_.TakeResult(*exchange);
  const int32_t* codes = told[1].Join().as<int32_t>();
  for (size_t rank = 0; rank < ranks_ && !*failure; ++rank) {
    if (codes[rank] == 0) continue;
    const Bytes cause = told[2].from(rank);
    *failure = {static_cast<Code>(codes[rank]), "The step failed on rank " + std::to_string(rank) +
                                                    ". " +
                                                    std::string(cause.as<char>(), cause.size)};
  }
  const int64_t* all = told[0].Join().as<int64_t>();
  return {all, all + told[0].rows()};
}

Router::Agreed Router::Begin(const std::vector<BatchKeys>& own, int64_t sentinel,
                             const std::function<bool(const Routed&)>& is_ready) {
  // An earlier run's withdrawal comes first. Python makes it, within its polling interval.
  while (IsWithdrawalDue() && !is_closing_)
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
  if (sentinel != 0) ConsumeSentinel(sentinel);
  DropVoidGuess();

  std::vector<int64_t> numbers(kFirstTime + own.size());
  numbers[kPlannerNumber] = planner_;
  std::optional<Outgoing> outgoing;
  std::optional<Failure> failure;
  try {
    for (size_t m = 0; m < own.size(); ++m) numbers[kFirstTime + m] = own[m].Time();
    const std::shared_ptr<const Routed> ahead = Ahead();
    numbers[kGuessHeld] = Holds(own);
    outgoing = numbers[kGuessHeld] ? guess_->outgoing : Arrange(own);
    numbers[kPlansStand] = numbers[kGuessHeld] && ahead && is_ready(*ahead);
  } catch (const std::exception&) {
    failure = Failure::Current();
  }
  const size_t width = numbers.size();
  const std::vector<int64_t> told = Tell(spec_.peers->name, std::move(numbers), &failure);
  const auto of_ranks = [&](size_t index) {
    std::vector<int64_t> values;
    for (size_t rank = 0; rank < ranks_; ++rank) values.push_back(told[rank * width + index]);
    return values;
  };
  const auto on_all_ranks = [&](size_t index) {
    const std::vector<int64_t> flags = of_ranks(index);
    return std::count(flags.begin(), flags.end(), 0) == 0;
  };

  // Every rank is here, so this step's guesses are spent on all of them.
  uint64_t planners = 0;
  for (const int64_t number : of_ranks(kPlannerNumber)) planners = Mix64(planners + number);
  const std::string name = Exchanges::kAhead + spec_.peers->name + " " + std::to_string(planners);
  const std::optional<Guessed> guess = std::exchange(guess_, std::nullopt);
  if (std::exchange(ahead_name_, name) == name && !guess) exchanges_.Withdraw(name, false);
  if (failure) throw Error(failure->code, failure->text);

  Agreed agreed{nullptr, {}, on_all_ranks(kPlansStand)};
  if (on_all_ranks(kGuessHeld) && guess->routed) {
    agreed.routed = guess->routed;
  } else {
    const std::shared_ptr<Exchange> exchange =
        on_all_ranks(kGuessHeld)
            ? guess->exchange
            : exchanges_.Start(spec_.peers->name + " again", signature_, outgoing->columns);
    SlowWait::Await(exchanges_, spec_.peers->name, exchange, is_closing_);
    agreed.routed = Merge(*outgoing, *exchange);
  }
  for (size_t m = 0; m < own.size(); ++m) {
    agreed.keys.push_back(agreed.routed->owned[m].WithTimes(Shared(of_ranks(kFirstTime + m))));
  }
  return agreed;
}

void Router::AgreeOnPlans(const std::optional<Failure>& own) {
  std::optional<Failure> failure = own;
  Tell(spec_.peers->name + " plans", {0}, &failure);
  if (failure) throw Error(failure->code, failure->text);
}

}  // namespace mxrec::staged
