#pragma once

#include <gtest/gtest.h>

#include <list>
#include <mutex>
#include <random>

#include "engine/base/error.h"
#include "engine/ranks/network.h"

namespace mxrec {

// What the ranks of one test have sent, and no rank has matched yet.
struct Fabric {
  struct Sent {
    int from, to, tag;
    Bytes bytes;
    Network::Hold hold;
  };
  std::mutex mutex;
  std::list<Sent> sent;
};

// As slow as MPI may be: a send is complete only once it is received, and receives end in any
// order.
class LazyNetwork final : public Network {
 public:
  LazyNetwork(Fabric& fabric, int rank) : fabric_(fabric), rank_(rank), random_(rank) {}

  void Send(const Bytes& bytes, int peer, int tag, const Hold& hold) override {
    if (is_broken) Fail(Code::kInternal, "The cable is cut.");
    std::lock_guard<std::mutex> lock(fabric_.mutex);
    fabric_.sent.push_back({rank_, peer, tag, bytes, std::make_shared<char>()});
    sending_.emplace_back(fabric_.sent.back().hold, hold);
  }

  void Receive(const Bytes& into, int peer, int tag, const Hold& hold) override {
    receiving_.push_back({into, peer, tag, hold, std::nullopt});
  }

  std::optional<Bytes> ReceiveAny(int tag, const Hold& hold) override {
    std::optional<Fabric::Sent> sent = Match(-1, tag);
    if (!sent) return std::nullopt;
    receiving_.push_back({Bytes::Allocate(sent->bytes.size), sent->from, tag, hold, sent});
    return receiving_.back().into;
  }

  void Progress() override {
    receiving_.remove_if([&](Receiving& it) {
      if (!it.sent) it.sent = Match(it.peer, it.tag);
      if (!it.sent || random_() % 2) return false;
      EXPECT_EQ(it.sent->bytes.size, it.into.size);
      std::copy_n(it.sent->bytes.data.get(), it.into.size, it.into.data.get());
      std::lock_guard<std::mutex> lock(fabric_.mutex);
      it.sent.reset();
      return true;
    });
    std::lock_guard<std::mutex> lock(fabric_.mutex);
    sending_.remove_if([](const auto& it) { return it.first.expired(); });
  }

  bool is_busy() const override { return !sending_.empty() || !receiving_.empty(); }

  bool is_broken = false;

 private:
  struct Receiving {
    Bytes into;
    int peer, tag;
    Hold hold;
    std::optional<Fabric::Sent> sent;
  };

  std::optional<Fabric::Sent> Match(int peer, int tag) {
    std::lock_guard<std::mutex> lock(fabric_.mutex);
    for (auto it = fabric_.sent.begin(); it != fabric_.sent.end(); ++it) {
      if (it->to != rank_ || it->tag != tag || (peer >= 0 && it->from != peer)) continue;
      const Fabric::Sent sent = *it;
      fabric_.sent.erase(it);
      return sent;
    }
    return std::nullopt;
  }

  Fabric& fabric_;
  int rank_;
  std::mt19937 random_;
  std::list<std::pair<std::weak_ptr<void>, Hold>> sending_;
  std::list<Receiving> receiving_;
};

}  // namespace mxrec
