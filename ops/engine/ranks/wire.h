#pragma once

#include <deque>
#include <list>
#include <map>
#include <string>
#include <vector>

#include "engine/ranks/network.h"

namespace mxrec {

struct Message {
  struct Piece {
    Bytes bytes;  // Has only a size until the piece is collected.
    int tag = 0;  // Not 0 for a rendezvous payload: one that waits at its sender to be collected.
  };

  int sender = 0;
  bool on_demand = false;  // Its large pieces are left for Collect.
  std::string body;
  std::vector<Piece> pieces;
};

// Messages between ranks. Nothing blocks, and each sender's arrive in order. Not thread-safe.
//
// A message is a header, which has the small pieces in it, and then the large pieces.
class Wire {
 public:
  Wire(std::unique_ptr<Network> network, int rank, int ranks);

  // `hold` is released once the peer has all of it, or the network has a copy. With
  // `at_once` no piece waits at this end, even if it is `on_demand`.
  void Send(int peer, bool on_demand, const std::string& body, const std::vector<Bytes>& pieces,
            const Network::Hold& hold = nullptr, bool at_once = false);
  // Fills `into` from a piece of that size. Every rendezvous payload must be collected, once.
  void Collect(int sender, const Message::Piece& piece, const Bytes& into,
               const Network::Hold& hold);
  // Moves the transfers on, and gives the messages that have arrived.
  std::vector<Message> Poll();

  bool is_busy() const { return network_->is_busy(); }
  int64_t bytes_sent() const { return bytes_sent_; }
  int64_t bytes_received() const { return bytes_received_; }

 private:
  template <typename Content>
  struct Arriving {
    Content content;
    std::weak_ptr<void> transfers;
  };

  struct Peer {
    int last_tag = 0;  // Of the rendezvous payloads to it.
    int64_t headers_sent = 0, headers_opened = 0;
    std::map<int64_t, Bytes> early_headers;  // Whole before one that it sent earlier.
  };

  void OpenInOrder(const Bytes& header);
  void Open(const Bytes& header);

  std::unique_ptr<Network> network_;
  int rank_;
  std::vector<Peer> peers_;
  std::list<Arriving<Bytes>> headers_;
  std::map<int, std::deque<Arriving<Message>>> messages_;  // By sender.
  int64_t bytes_sent_ = 0, bytes_received_ = 0;
};

}  // namespace mxrec
