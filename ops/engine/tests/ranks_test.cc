#include <gtest/gtest.h>

#include <cmath>
#include <numeric>
#include <random>
#include <thread>

#include "engine/base/error.h"
#include "engine/ranks/all_to_all.h"
#include "engine/ranks/encoding.h"
#include "engine/ranks/exchanges.h"
#include "engine/tests/lazy_network.h"

namespace mxrec {
namespace {

template <typename T>
Bytes BytesWith(const std::vector<T>& values) {
  const Bytes bytes = Bytes::Allocate(values.size() * sizeof(T));
  std::copy(values.begin(), values.end(), bytes.as<T>());
  return bytes;
}

template <typename T>
std::vector<T> ValuesIn(const Bytes& bytes) {
  return {bytes.as<T>(), bytes.as<T>() + bytes.size / sizeof(T)};
}

class ExchangesTest : public testing::Test {
 protected:
  static constexpr int kRanks = 3;

  ExchangesTest() {
    for (int rank = 0; rank < kRanks; ++rank) {
      auto network = std::make_unique<LazyNetwork>(fabric_, rank);
      networks_.push_back(network.get());
      ranks_.push_back(std::make_unique<Exchanges>(std::move(network), rank, kRanks));
    }
  }

  // Empty, inline or by rendezvous, by the ranks and the round.
  static std::vector<int32_t> PieceOf(int from, int to, int round) {
    std::vector<int32_t> values((from + to + round) % 3 * 200);
    std::iota(values.begin(), values.end(), 1000 * (from + kRanks * (to + kRanks * round)));
    return values;
  }

  std::shared_ptr<Exchange> Start(int rank, const char* name, int round,
                                  const char* signature = "") {
    std::vector<int32_t> all;
    std::vector<size_t> sizes;
    for (int to = 0; to < kRanks; ++to) {
      const std::vector<int32_t> piece = PieceOf(rank, to, round);
      all.insert(all.end(), piece.begin(), piece.end());
      sizes.push_back(piece.size());
    }
    return ranks_[rank]->Start(name, signature,
                               {Column::Split(BytesWith(all), 4, sizes.data(), kRanks)});
  }

  void ExpectResult(int rank, Exchange& exchange, int round) {
    std::vector<int32_t> expected;
    for (int from = 0; from < kRanks; ++from) {
      for (const int32_t value : PieceOf(from, rank, round)) expected.push_back(value);
    }
    EXPECT_EQ(ValuesIn<int32_t>(ranks_[rank]->TakeResult(exchange).at(0).Join()), expected);
  }

  // Gives rank 0's messages.
  std::vector<Message> Settle() {
    std::vector<Message> messages;
    for (int poll = 0; poll < 200; ++poll) {
      for (Message& message : ranks_[0]->Poll().messages) messages.push_back(std::move(message));
      for (int rank = 1; rank < kRanks; ++rank) ranks_[rank]->Poll();
    }
    return messages;
  }

  void ExpectNothingLeft() {
    for (const auto& rank : ranks_) EXPECT_FALSE(rank->is_busy());
    EXPECT_TRUE(fabric_.sent.empty());
  }

  Fabric fabric_;
  std::vector<LazyNetwork*> networks_;
  std::vector<std::unique_ptr<Exchanges>> ranks_;
};

TEST_F(ExchangesTest, ThreadsOfEachRankRunTheirExchangesInAnyOrder) {
  std::vector<std::thread> threads;
  for (int i = 0; i < 2 * kRanks; ++i) {
    threads.emplace_back([this, rank = i / 2, name = i % 2 ? "rows" : "keys", first = i % 2] {
      for (int round = first; round < 40; round += 2) {
        const auto exchange = Start(rank, name, round);
        ASSERT_TRUE(ranks_[rank]->Await(*exchange, std::chrono::seconds(60)));
        ExpectResult(rank, *exchange, round);
      }
    });
  }
  for (std::thread& thread : threads) thread.join();
  ExpectNothingLeft();
}

TEST_F(ExchangesTest, AWithdrawalFailsOneExchangeAndLeavesNothingInFlight) {
  const auto failed = Start(0, "keys", 1);
  Start(2, "keys", 1);
  Settle();
  EXPECT_EQ(ranks_[0]->StateOf(*failed).absent, std::vector<int>{1});
  EXPECT_EQ(ranks_[1]->StartedElsewhere().at("keys"), (std::vector<int>{0, 2}));
  ranks_[1]->Withdraw("keys", true);
  const std::shared_ptr<Exchange> next[] = {Start(0, "keys", 2), Start(1, "keys", 2),
                                            Start(2, "keys", 2)};
  Settle();
  const ExchangeState state = ranks_[0]->StateOf(*failed);
  EXPECT_TRUE(state.withdrawn_by == 1 && state.input_ended && !state.is_done);
  for (int rank = 0; rank < kRanks; ++rank) ExpectResult(rank, *next[rank], 2);
  ExpectNothingLeft();
}

TEST_F(ExchangesTest, SignaturesThatDifferAreNamedOnEveryRank) {
  const std::shared_ptr<Exchange> started[] = {
      Start(0, "rows", 0, "dim 4"), Start(1, "rows", 0, "dim 4"), Start(2, "rows", 0, "dim 8")};
  Settle();
  for (int rank = 0; rank < kRanks; ++rank) {
    const ExchangeState state = ranks_[rank]->StateOf(*started[rank]);
    EXPECT_EQ(std::tie(state.differing_rank, state.first_signature, state.differing_signature),
              std::make_tuple(2, "dim 4", "dim 8"));
  }
  ExpectNothingLeft();
}

TEST_F(ExchangesTest, ARestartForgetsWhatOnlySomeRanksStarted) {
  Start(1, "keys", 1);
  Settle();
  std::vector<std::shared_ptr<Exchange>> next;
  for (int rank = 0; rank < kRanks; ++rank) {
    ranks_[rank]->Restart();
    next.push_back(Start(rank, "keys", 2));
    Settle();
  }
  for (int rank = 0; rank < kRanks; ++rank) ExpectResult(rank, *next[rank], 2);
  ExpectNothingLeft();
}

TEST_F(ExchangesTest, MessagesAndExchangesOfOneSenderKeepTheirOrder) {
  for (int i = 0; i < 20; ++i) {
    ranks_[1]->SendMessage(0, std::to_string(i), {BytesWith(PieceOf(1, 0, i))});
  }
  const auto exchange = Start(0, "barrier", 0);
  for (int rank = 1; rank < kRanks; ++rank) Start(rank, "barrier", 0);
  const std::vector<Message> messages = Settle();
  ASSERT_EQ(messages.size(), 20u);
  for (int i = 0; i < 20; ++i) {
    EXPECT_EQ(messages[i].body, std::to_string(i));
    EXPECT_EQ(ValuesIn<int32_t>(messages[i].pieces.at(0).bytes), PieceOf(1, 0, i));
  }
  EXPECT_EQ(ranks_[0]->StateOf(*exchange).messages_before, 20);
}

TEST_F(ExchangesTest, AnErrorOfTheNetworkIsReportedAndEndsTheWait) {
  networks_[0]->is_broken = true;
  EXPECT_FALSE(ranks_[0]->Await(*Start(0, "keys", 0), std::chrono::hours(1)));
  EXPECT_EQ(ranks_[0]->Poll().error, "The cable is cut.");
}

TEST(AllToAllTest, PaddedAndUnorderedGradientsGoToTheirOwners) {
  const int32_t indices[] = {4, -1, 0, 2, -1};
  const Bytes sums = BytesWith<float>({4, 9, 0, 2, 9});
  const std::vector<Column> columns =
      GradientColumns(indices, 5, sums, 1, DType::kFloat32, {2, 0, 3}, 3);
  const std::vector<int32_t> expected_places[] = {{0}, {}, {0, 2}};
  const std::vector<float> expected_sums[] = {{0}, {}, {2, 4}};
  for (size_t rank = 0; rank < 3; ++rank) {
    const KeyMask selection(columns[1].piece(rank), columns[0].pieces[rank].rows);
    EXPECT_EQ(selection.indices, expected_places[rank]);
    EXPECT_EQ(ValuesIn<float>(columns[0].piece(rank)), expected_sums[rank]);
  }
  EXPECT_THROW(GradientColumns(indices, 5, sums, 1, DType::kFloat32, {2, 0, 2}, 3), Error);
}

TEST_F(ExchangesTest, RowsThatWereNotFoundAreNotSentAndArriveAsZeros) {
  constexpr size_t kDim = 3, kFetched = 20;
  std::mt19937 random(1);
  for (const DType dtype : {DType::kFloat32, DType::kBfloat16, DType::kFloat16}) {
    for (const unsigned missing_of_4 : {0, 1, 4}) {
      std::vector<float> values(kFetched * kDim);
      bool found[kFetched];
      for (size_t row = 0; row < kFetched; ++row) {
        found[row] = random() % 4 >= missing_of_4;
        for (size_t c = 0; c < kDim; ++c) values[row * kDim + c] = found[row] * (row + 50.0f * c);
      }
      const std::vector<int32_t> sizes = {11, 0, 17}, starts = {0, 11, 11};
      std::vector<int32_t> inverse(28);
      for (int32_t& index : inverse) index = random() % kFetched;
      const OwnedRows owned{{inverse.data(), inverse.size(), sizes, kFetched},
                            {values.data(), kFetched, kDim},
                            found,
                            dtype};
      std::vector<std::shared_ptr<Exchange>> started;
      for (int rank = 0; rank < kRanks; ++rank) {
        std::vector<Column> columns = RowColumns(owned, rank);
        if (missing_of_4 == 4 && rank != 0) {
          EXPECT_EQ(columns[0].piece(0).size, 0u);
        }
        started.push_back(ranks_[rank]->Start("rows", "", std::move(columns)));
      }
      Settle();
      for (int rank = 0; rank < kRanks; ++rank) {
        const ReceivedRows got =
            ReceiveRows(owned, ranks_[rank]->TakeResult(*started[rank]).data());
        ASSERT_EQ(got.found.size, static_cast<size_t>(kRanks * sizes[rank]));
        for (size_t i = 0; i < got.found.size; ++i) {
          const int32_t row = inverse[starts[rank] + i % sizes[rank]];
          EXPECT_EQ(got.found.as<bool>()[i], found[row]);
          EXPECT_TRUE(std::equal(&values[row * kDim], &values[row * kDim] + kDim,
                                 got.values.as<float>() + i * kDim));
        }
      }
    }
  }
}

TEST(EncodingTest, IntegersTakeTheFewestBytesThatHoldThemAll) {
  const std::pair<int64_t, size_t> cases[] = {{127, 1},       {-128, 1},      {128, 2},
                                              {-129, 2},      {32767, 2},     {32768, 4},
                                              {INT32_MAX, 4}, {INT32_MIN, 4}, {INT32_MAX + 1LL, 8},
                                              {INT64_MIN, 8}};
  for (const auto& [value, width] : cases) {
    for (const std::vector<int64_t>& keys : {std::vector<int64_t>{-1, value}, {value, -1}}) {
      const Column sent = Compacted<int64_t>(Column::ToAll(BytesWith(keys), 8, 2, 3), 1);
      EXPECT_EQ(sent.piece(2).size, 2 * width + 1);
      const Column joined = Restored<int64_t>({sent, 1, {}}, BytesWith<int64_t>({5}));
      EXPECT_EQ(ValuesIn<int64_t>(joined.bytes),
                (std::vector<int64_t>{keys[0], keys[1], 5, keys[0], keys[1]}));
    }
  }
}

TEST(EncodingTest, AFiniteValueStaysFinite) {
  constexpr float kMost = std::numeric_limits<float>::max();
  std::vector<float> values = {kMost, -kMost, INFINITY, 1};
  std::byte narrow[8];
  NarrowFinite(DType::kBfloat16, values.data(), 1, 4, narrow);
  EXPECT_THROW(NarrowFinite(DType::kFloat16, values.data(), 1, 4, narrow), Error);
  Widen(DType::kBfloat16, narrow, 1, 4, values.data());
  EXPECT_EQ(values, (std::vector<float>{0x1.fep127f, -0x1.fep127f, INFINITY, 1}));
}

}  // namespace
}  // namespace mxrec
