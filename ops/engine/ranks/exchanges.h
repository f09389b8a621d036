#pragma once

#include <atomic>
#include <chrono>
#include <map>
#include <mutex>
#include <tuple>

#include "engine/ranks/columns.h"
#include "engine/ranks/wire.h"

namespace mxrec {

// One exchange, in which every rank sends columns to every other. Only Exchanges looks inside.
struct Exchange;

struct ExchangeState {
  std::vector<int> absent;   // The ranks that have neither started it nor withdrawn.
  int withdrawn_by = -1;     // The first rank to withdraw.
  bool input_ended = false;  // Its reason.
  int differing_rank = -1;   // One whose signature is not that of rank 0.
  std::string first_signature, differing_signature;
  bool is_done = false;
  int64_t barriers = 0;         // How many came before it.
  int64_t messages_before = 0;  // How many messages had arrived when the last rank's part did.
};

// All of one rank's traffic: exchanges, and messages, whose meaning is the caller's. Each sender's
// stay in one order. Any thread may call any method, and only Await blocks.
//
// An exchange is known by its name and by how many of that name came before it, so the order in
// which a rank starts different ones does not matter. A rank that cannot start one withdraws from
// it. That takes the same sequence number, so the ranks stay in step and can carry on.
class Exchanges {
 public:
  // Begins the name of an exchange that is only a guess, and that other ranks may never start. Its
  // columns are sent at once, and StartedElsewhere passes over it.
  static constexpr char kAhead[] = "ahead: ";

  Exchanges(std::unique_ptr<Network> network, int rank, int ranks);

  int rank() const { return rank_; }
  int ranks() const { return ranks_; }
  // How often Restart has been called. It never waits for the network.
  int64_t barriers() const { return barriers_; }

  // `signature` describes the columns, and must be the same on all ranks.
  std::shared_ptr<Exchange> Start(const std::string& name, const std::string& signature,
                                  std::vector<Column> columns);
  void Withdraw(const std::string& name, bool input_ended);
  // Polls until it is done, and says so; or until it has failed, or the time is up.
  bool Await(const Exchange& exchange, std::chrono::microseconds patience);
  ExchangeState StateOf(const Exchange& exchange);
  // Once it is done. The exchange then holds no memory.
  std::vector<Gathered> TakeResult(Exchange& exchange);

  // By name, the ranks that have started an exchange which this one has not.
  std::map<std::string, std::vector<int>> StartedElsewhere();
  // After a barrier. Whatever some ranks started and others did not is forgotten.
  void Restart();

  void SendMessage(int peer, const std::string& body, const std::vector<Bytes>& pieces);

  struct Events {
    std::vector<Message> messages;
    bool exchanges_changed = false;
    std::string error;  // Of the network, once.
  };
  // Moves the transfers on, and gives what has happened since the last call.
  Events Poll();
  bool is_busy();
  // Whether a message has waited this long for Poll.
  bool HasMessageOlderThan(std::chrono::microseconds age);

  // The job has failed: Await gives up at once.
  void Abandon();
  // The network is never called again.
  void Close();

  struct Totals {
    int64_t exchanges, bytes_sent, bytes_received;
  };
  Totals totals();

 private:
  // How many barriers came before, the name, and how many of that name.
  using Id = std::tuple<int64_t, std::string, int64_t>;

  template <typename Work>
  void UseNetwork(Work work);
  std::shared_ptr<Exchange> Post(const std::string& name, int64_t kind,
                                 const std::string& signature, std::vector<Column> columns);
  std::shared_ptr<Exchange> Find(const Id& id);
  void Progress();
  void Add(Message message);
  void ReceiveParts(Exchange& exchange);
  void Discard(Exchange& exchange);

  const int rank_, ranks_;
  std::mutex mutex_;
  Wire wire_;
  std::map<Id, std::shared_ptr<Exchange>> open_;     // Some rank has started them, and not yet all.
  std::map<std::string, int64_t> sequence_numbers_;  // The next for each name.
  std::vector<std::weak_ptr<void>> receiving_;
  std::atomic<int64_t> barriers_{0};
  int64_t started_ = 0, messages_ = 0;
  Events events_;
  std::chrono::steady_clock::time_point first_message_time_;
  bool is_abandoned_ = false, is_closed_ = false;
};

// The process's own, which lives until the process ends. Throws until it is set.
Exchanges& TheExchanges();
void SetTheExchanges(std::unique_ptr<Exchanges> exchanges);

}  // namespace mxrec
