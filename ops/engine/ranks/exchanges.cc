#include "engine/ranks/exchanges.h"

#include <thread>
#include <utility>

#include "engine/ranks/packing.h"

namespace mxrec {

struct Exchange {
  struct Part {
    std::string signature;
    std::vector<size_t> rows;  // Of each piece.
    std::vector<Message::Piece> pieces;
  };

  std::map<int, Part> parts;  // By rank.
  bool is_started = false;
  std::vector<Column> sent;
  std::vector<Gathered> result;
  Network::Hold hold = std::make_shared<char>();  // Kept until the last transfer has begun.
  std::weak_ptr<void> transfers = hold;
  ExchangeState state;

  bool has_failed() const { return state.withdrawn_by >= 0 || state.differing_rank >= 0; }
  bool is_done() const { return transfers.expired(); }
};

namespace {

enum Kind : int64_t { kStarts, kStepFailed, kInputEnded };

std::atomic<Exchanges*> the_exchanges{nullptr};

bool IsAhead(const std::string& name) { return name.rfind(Exchanges::kAhead, 0) == 0; }

}  // namespace

Exchanges::Exchanges(std::unique_ptr<Network> network, int rank, int ranks)
    : rank_(rank), ranks_(ranks), wire_(std::move(network), rank, ranks) {}

// After an error the ranks may be out of step, so it ends the job, whichever thread meets it.
template <typename Work>
void Exchanges::UseNetwork(Work work) {
  if (is_closed_) return;
  try {
    work();
  } catch (const std::exception& error) {
    if (!std::exchange(is_abandoned_, true)) events_.error = error.what();
  }
}

std::shared_ptr<Exchange> Exchanges::Start(const std::string& name, const std::string& signature,
                                           std::vector<Column> columns) {
  return Post(name, kStarts, signature, std::move(columns));
}

void Exchanges::Withdraw(const std::string& name, bool input_ended) {
  Post(name, input_ended ? kInputEnded : kStepFailed, "", {});
}

std::shared_ptr<Exchange> Exchanges::Post(const std::string& name, int64_t kind,
                                          const std::string& signature,
                                          std::vector<Column> columns) {
  std::lock_guard<std::mutex> lock(mutex_);
  const int64_t number = sequence_numbers_[name]++;
  const std::shared_ptr<Exchange> exchange = Find({barriers(), name, number});
  exchange->is_started = true;
  exchange->state.barriers = barriers();
  exchange->sent = std::move(columns);
  started_ += kind == kStarts;
  std::string front;
  for (const int64_t field : {barriers(), number, kind}) Pack(front, field);
  Pack(front, name);
  Pack(front, signature);
  UseNetwork([&] {
    // Each rank begins with another peer, so that no peer is everyone's first.
    for (int i = 1; i <= ranks_; ++i) {
      const int peer = (rank_ + i) % ranks_;
      std::string body = front;
      std::vector<Bytes> pieces;
      for (const Column& column : exchange->sent) {
        Pack(body, column.pieces[peer].rows);
        pieces.push_back(column.piece(peer));
      }
      if (peer == rank_) return Add({rank_, true, body, {}});
      wire_.Send(peer, true, body, pieces, exchange->hold, IsAhead(name));
    }
  });
  return exchange;
}

std::shared_ptr<Exchange> Exchanges::Find(const Id& id) {
  std::shared_ptr<Exchange>& exchange = open_[id];
  if (!exchange) exchange = std::make_shared<Exchange>();
  return exchange;
}

void Exchanges::Add(Message message) {
  Unpacker fields(message.body);
  const int64_t barriers = fields.Number(), number = fields.Number(), kind = fields.Number();
  const Id id{barriers, fields.Text(), number};
  const std::shared_ptr<Exchange> exchange = Find(id);
  Exchange::Part& part = exchange->parts[message.sender];
  part = {fields.Text(), {}, std::move(message.pieces)};
  while (!fields.is_empty()) part.rows.push_back(fields.Number());

  ExchangeState& state = exchange->state;
  events_.exchanges_changed = true;
  state.messages_before = messages_;
  if (kind != kStarts && state.withdrawn_by < 0) {
    state.withdrawn_by = message.sender;
    state.input_ended = kind == kInputEnded;
  }
  if (exchange->parts.size() < static_cast<size_t>(ranks_)) return;
  open_.erase(id);
  const Exchange::Part& first = exchange->parts[0];
  for (const auto& [rank, other] : exchange->parts) {
    if (exchange->has_failed() || other.signature == first.signature) continue;
    state.differing_rank = rank;
    state.first_signature = first.signature;
    state.differing_signature = other.signature;
  }
  exchange->has_failed() ? Discard(*exchange) : ReceiveParts(*exchange);
}

void Exchanges::ReceiveParts(Exchange& exchange) {
  for (size_t c = 0; c < exchange.sent.size(); ++c) {
    const Column& sent = exchange.sent[c];
    std::vector<size_t> sizes;
    for (const auto& [rank, part] : exchange.parts) sizes.push_back(part.rows.at(c));
    Gathered gathered{Column::Split({}, sent.row_bytes, sizes.data(), ranks_),
                      static_cast<size_t>(rank_), sent.piece(rank_)};
    gathered.bytes = Bytes::Allocate(gathered.rows() * sent.row_bytes);
    for (const auto& [rank, part] : exchange.parts) {
      if (rank == rank_) continue;
      if (part.pieces.at(c).bytes.size != gathered.piece(rank).size) {
        Fail(Code::kInternal, "Rank ", rank, " sent rows of another size than its signature says.");
      }
      wire_.Collect(rank, part.pieces[c], gathered.piece(rank), exchange.hold);
    }
    exchange.result.push_back(std::move(gathered));
  }
  exchange.sent.clear();
  exchange.hold = nullptr;
  receiving_.push_back(exchange.transfers);
}

// Takes the payloads, so that their senders are rid of them.
void Exchanges::Discard(Exchange& exchange) {
  for (auto& [rank, part] : exchange.parts) {
    for (const Message::Piece& piece : std::exchange(part.pieces, {})) {
      wire_.Collect(rank, piece, Bytes::Allocate(piece.bytes.size), nullptr);
    }
  }
  exchange.sent.clear();
}

void Exchanges::Progress() {
  UseNetwork([&] {
    for (Message& message : wire_.Poll()) {
      if (message.on_demand) {
        Add(std::move(message));
      } else {
        if (events_.messages.empty()) first_message_time_ = std::chrono::steady_clock::now();
        events_.messages.push_back(std::move(message));
        ++messages_;
      }
    }
  });
  const auto received = std::remove_if(receiving_.begin(), receiving_.end(),
                                       [](const auto& transfers) { return transfers.expired(); });
  events_.exchanges_changed |= received != receiving_.end();
  receiving_.erase(received, receiving_.end());
}

bool Exchanges::Await(const Exchange& exchange, std::chrono::microseconds patience) {
  // MPI has no wait that sleeps.
  for (const auto end = std::chrono::steady_clock::now() + patience;; std::this_thread::yield()) {
    std::lock_guard<std::mutex> lock(mutex_);
    Progress();
    // A receive that has just begun often needs only one more call.
    if (!exchange.hold && !exchange.is_done()) Progress();
    if (is_abandoned_ || exchange.has_failed()) return false;
    if (exchange.is_done()) return true;
    if (std::chrono::steady_clock::now() >= end) return false;
  }
}

ExchangeState Exchanges::StateOf(const Exchange& exchange) {
  std::lock_guard<std::mutex> lock(mutex_);
  ExchangeState state = exchange.state;
  for (int rank = 0; rank < ranks_; ++rank) {
    if (rank != rank_ && exchange.parts.count(rank) == 0) state.absent.push_back(rank);
  }
  state.is_done = exchange.is_done();
  return state;
}

std::vector<Gathered> Exchanges::TakeResult(Exchange& exchange) {
  std::lock_guard<std::mutex> lock(mutex_);
  if (!exchange.is_done()) Fail(Code::kInternal, "An exchange was read before it was done.");
  return std::exchange(exchange.result, {});
}

std::map<std::string, std::vector<int>> Exchanges::StartedElsewhere() {
  std::lock_guard<std::mutex> lock(mutex_);
  std::map<std::string, std::vector<int>> found;
  for (const auto& [id, exchange] : open_) {
    if (exchange->is_started || std::get<0>(id) != barriers_ || IsAhead(std::get<1>(id))) continue;
    for (const auto& [rank, part] : exchange->parts) found[std::get<1>(id)].push_back(rank);
  }
  return found;
}

void Exchanges::Restart() {
  std::lock_guard<std::mutex> lock(mutex_);
  ++barriers_;
  sequence_numbers_.clear();
  while (!open_.empty() && std::get<0>(open_.begin()->first) < barriers_) {
    UseNetwork([&] { Discard(*open_.begin()->second); });
    open_.erase(open_.begin());
  }
}

void Exchanges::SendMessage(int peer, const std::string& body, const std::vector<Bytes>& pieces) {
  std::lock_guard<std::mutex> lock(mutex_);
  UseNetwork([&] { wire_.Send(peer, false, body, pieces); });
}

Exchanges::Events Exchanges::Poll() {
  std::lock_guard<std::mutex> lock(mutex_);
  Progress();
  return std::exchange(events_, {});
}

bool Exchanges::is_busy() {
  std::lock_guard<std::mutex> lock(mutex_);
  return wire_.is_busy();
}

bool Exchanges::HasMessageOlderThan(std::chrono::microseconds age) {
  std::lock_guard<std::mutex> lock(mutex_);
  return !events_.messages.empty() && std::chrono::steady_clock::now() - first_message_time_ >= age;
}

void Exchanges::Abandon() {
  std::lock_guard<std::mutex> lock(mutex_);
  is_abandoned_ = true;
}

void Exchanges::Close() {
  std::lock_guard<std::mutex> lock(mutex_);
  is_abandoned_ = is_closed_ = true;
}

Exchanges::Totals Exchanges::totals() {
  std::lock_guard<std::mutex> lock(mutex_);
  return {started_, wire_.bytes_sent(), wire_.bytes_received()};
}

Exchanges& TheExchanges() {
  if (Exchanges* exchanges = the_exchanges) return *exchanges;
  Fail(Code::kFailedPrecondition,
       "This graph was built for several ranks, and this process is not one of them. Build the "
       "model again here, and restore its checkpoint.");
}

void SetTheExchanges(std::unique_ptr<Exchanges> exchanges) { the_exchanges = exchanges.release(); }

}  // namespace mxrec
