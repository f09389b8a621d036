#include <gtest/gtest.h>

#include <cstdlib>
#include <future>
#include <numeric>
#include <random>
#include <thread>

#include "engine/channels/acl.h"
#include "engine/channels/emulated_card.h"
#include "engine/channels/process_channel.h"
#include "engine/channels/shared_channel.h"
#include "engine/channels/swap_tables.h"

namespace mxrec::channels {
namespace {

constexpr Timeout kPoll{0}, kBrief{5}, kLong{60000};

Message Matrix(int64_t rows, int64_t width, float first) {
  Item item = Item::Allocate<float>({rows, width});
  std::iota(item.data<float>(), item.data<float>() + item.size(), first);
  return Message::Of({item});
}

bool IsMatrix(const std::optional<Message>& message, int64_t rows, int64_t width, float first) {
  if (!message || message->items.size() != 1) return false;
  const Item &item = message->items[0], wanted = Matrix(rows, width, first).items[0];
  return item.dims == wanted.dims &&
         std::equal(item.data<float>(), item.data<float>() + item.size(), wanted.data<float>());
}

template <typename Action>
std::string ChannelErrorOf(Action action) {
  try {
    action();
  } catch (const Error& error) {
    return error.what();
  }
  return "no error";
}

#define EXPECT_FAILS_WITH(text, ...) \
  EXPECT_PRED_FORMAT2(testing::IsSubstring, text, ChannelErrorOf([&] { __VA_ARGS__; }))

// Every test leaves the library with no handle, and with no misuse that it did not intend.
class WithEmulatedAcl : public testing::Test {
 protected:
  void SetUp() override {
    Acl::Use({MXREC_EMULATED_ACL});
    misuses_ = Count("emulatedMisuses");
  }
  void TearDown() override {
    EXPECT_EQ(Count("emulatedMisuses"), misuses_);
    EXPECT_EQ(Count("emulatedLiveHandles"), 0);
    Acl::Use({});
  }
  static int64_t Count(const char* function) { return Acl::Get().Find<int64_t()>(function)(); }

  int64_t misuses_ = 0;
};

class EachTransport : public WithEmulatedAcl,
                      public testing::WithParamInterface<std::tuple<Transport, bool>> {
 protected:
  void SetUp() override {
    WithEmulatedAcl::SetUp();
    std::tie(options_.transport, options_.shared_memory) = GetParam();
    options_.name = "rows";
    options_.capacity = 3;
    // Small, so that it wraps round, and for both ends.
    if (options_.transport == Transport::kAcltdt && options_.shared_memory) {
      queues_ = CardQueues("rows", 0, 4000);
    }
  }
  void TearDown() override {
    queues_ = {};
    WithEmulatedAcl::TearDown();
  }

  ChannelOptions options_;
  std::pair<std::shared_ptr<SharedQueue>, std::shared_ptr<SharedQueue>> queues_;
};

INSTANTIATE_TEST_SUITE_P(Channels, EachTransport,
                         testing::Combine(testing::Values(Transport::kProcess, Transport::kAcltdt),
                                          testing::Bool()));

TEST_P(EachTransport, HoldsItsCapacityInOrder) {
  const auto channel = OpenChannel(options_);
  for (int i = 0; i < 3; ++i) ASSERT_TRUE(channel->Send(Matrix(i, 2, i), kPoll));
  EXPECT_FALSE(channel->Send(Matrix(1, 2, 9), kBrief));
  EXPECT_EQ(channel->Size(), 3u);
  const auto empty = channel->Receive(kPoll), one = channel->Receive(kPoll);
  channel->Clear();
  EXPECT_FALSE(channel->Receive(kBrief));
  ASSERT_TRUE(channel->Send(Matrix(4, 2, 7), kPoll));
  EXPECT_TRUE(IsMatrix(channel->Receive(kPoll), 4, 2, 7));
  EXPECT_TRUE(IsMatrix(empty, 0, 2, 0) && IsMatrix(one, 1, 2, 1));
}

TEST_P(EachTransport, CarriesMessagesOfEverySizeBetweenThreads) {
  const auto channel = OpenChannel(options_);
  std::mt19937 random(1);
  std::vector<int64_t> rows(600);
  for (int64_t& count : rows) count = random() % 3 == 0 ? random() % 334 : random() % 20;
  auto sent = std::async(std::launch::async, [&] {
    for (size_t i = 0; i < rows.size(); ++i) {
      if (!channel->Send(Matrix(rows[i], 3, i), kLong)) return false;
    }
    return true;
  });
  size_t right = 0;
  for (size_t i = 0; i < rows.size(); ++i)
    right += IsMatrix(channel->Receive(kLong), rows[i], 3, i);
  EXPECT_EQ(right, rows.size());
  EXPECT_TRUE(sent.get());
}

TEST_P(EachTransport, ClosingWakesAWaiterWithTheReason) {
  auto channel = OpenChannel(options_);
  EXPECT_FAILS_WITH("is in use", OpenChannel(options_));
  auto waiter = std::async(std::launch::async,
                           [&] { return ChannelErrorOf([&] { channel->Receive(kLong); }); });
  std::this_thread::sleep_for(kBrief);
  channel->Close("The planner died.");
  EXPECT_EQ(waiter.get(), "The planner died.");
  EXPECT_FAILS_WITH("The planner died.", channel->Send(Matrix(1, 1, 0), kLong));

  channel.reset();
  channel = OpenChannel(options_);
  ASSERT_TRUE(channel->Send(Matrix(1, 1, 5), kPoll));
  channel.reset();
  EXPECT_EQ(OpenChannel(options_)->Size(), 0u);
}

TEST_P(EachTransport, RefusesWhatItCannotHold) {
  for (size_t capacity : {size_t{1}, options_.shared_memory ? size_t{51} : size_t{8193}}) {
    ChannelOptions options = options_;
    options.capacity = capacity;
    EXPECT_FAILS_WITH("can hold from 2 to", OpenChannel(options));
  }
  const auto channel = OpenChannel(options_);
  Message message = Matrix(2, 2, 0);
  message.items[0].dims = {3, 2};
  EXPECT_FAILS_WITH("16 bytes for float32 [3, 2]", channel->Send(message, kPoll));
  EXPECT_FAILS_WITH("at least one tensor", channel->Send({}, kPoll));
  if (options_.shared_memory) {
    EXPECT_FAILS_WITH("one float32 matrix", channel->Send(Message::EndOfSequence(), kPoll));
  }
  options_.name.assign(128, 'n');
  EXPECT_FAILS_WITH("1 to 127 bytes", OpenChannel(options_));
}

TEST(ProcessChannel, KeepsScopesApartAndFailsAStepThatOutlivesTheHost) {
  ChannelOptions options;
  options.name = "go";
  const auto other = OpenChannel(options);
  options.scope = 1;
  auto host = OpenChannel(options);
  const auto step = FindInProcess(1, "go");
  const Message message = Matrix(2, 2, 0);
  ASSERT_TRUE(host->Send(message, kPoll));
  EXPECT_EQ(other->Size(), 0u);
  host.reset();
  EXPECT_EQ(step->Receive(kLong)->items[0].bytes.data, message.items[0].bytes.data);
  EXPECT_FAILS_WITH("closed by the host", step->Receive(kLong));
  EXPECT_FAILS_WITH("is not open", FindInProcess(1, "go"));
}

TEST(ProcessChannel, CallersGetTheirOwnReplies) {
  ProcessChannel requests({}), replies({});
  replies.Send(Matrix(1, 1, -1), kPoll);
  const auto call = [&](float first) {
    int right = 0;
    for (int i = 0; i < 100; ++i) {
      right += IsMatrix(requests.Call(Matrix(1, 1, first + i), replies, kLong), 1, 1, first + i);
    }
    return right;
  };
  auto one = std::async(std::launch::async, call, 0),
       two = std::async(std::launch::async, call, 500);
  for (int i = 0; i < 200; ++i) replies.Send(requests.Receive(kLong).value(), kLong);
  EXPECT_EQ(one.get() + two.get(), 200);
}

using Acltdt = WithEmulatedAcl;

TEST_F(Acltdt, CarriesEachKindOfMessageToTheCardAndBack) {
  auto host = OpenChannel({Transport::kAcltdt, "go", Direction::kToDevice, 4, 3, 0, false});
  Item scalar = Item::Allocate<int64_t>({});
  *scalar.data<int64_t>() = -5;
  // The odd byte leaves the next item misaligned in the library's buffer.
  host->Send(Message::Of({Item::Of<uint8_t>({7}), scalar, Item::Of<int32_t>({})}), kPoll);
  WriteAsCard(3, "go", ReadAsCard(3, "go", kPoll), kPoll);
  host->Send(Message::Abnormal(Code::kDataLoss, "text"), kPoll);
  host->Send(Message::EndOfSequence(), kPoll);
  const std::vector<Item> items = host->Receive(kPoll).value().items;
  ASSERT_EQ(items.size(), 3u);
  EXPECT_EQ(items[0].Describe() + items[1].Describe() + items[2].Describe(),
            "uint8 [1]int64 []int32 [0]");
  EXPECT_EQ(*items[1].data<int64_t>(), -5);
  EXPECT_EQ(ReadAsCard(3, "go", kPoll).kind, Message::Kind::kAbnormal);
  EXPECT_EQ(ReadAsCard(3, "go", kPoll).kind, Message::Kind::kEndOfSequence);
  EXPECT_FAILS_WITH("has sent none", ReadAsCard(3, "go", kBrief));
  EXPECT_FAILS_WITH("has not created it", ReadAsCard(2, "go", kBrief));
  EXPECT_FAILS_WITH("aclrtSetDevice failed for device 64",
                    OpenChannel({Transport::kAcltdt, "go", Direction::kToHost, 2, 64, 0, false}));
}

TEST_F(Acltdt, TheEmulatedLibraryKeepsTheRules) {
  const Acl& acl = Acl::Get();
  acl.SetDevice(0);
  EXPECT_EQ(acl.aclInit(nullptr), Acl::kRepeatedInit);
  const auto create = acl.acltdtCreateChannelWithCapacity;
  const std::string name(127, 'n');
  EXPECT_FALSE(create(0, "c", 1) || create(0, "c", 8193) || create(0, (name + "n").c_str(), 2));
  void* channel = create(0, name.c_str(), 2);
  ASSERT_TRUE(channel != nullptr && create(0, name.c_str(), 2) == nullptr);

  int64_t value = 1, length = 1;
  EXPECT_FALSE(acl.acltdtCreateDataItem(0, &length, 0, 9, &value, 8));
  EXPECT_FALSE(acl.acltdtCreateDataItem(0, nullptr, 1, 9, &value, 8));
  void* item = acl.acltdtCreateDataItem(0, &length, 1, 9, &value, 8);
  void *sent = acl.acltdtCreateDataset(), *received = acl.acltdtCreateDataset();
  acl.acltdtAddDataItem(sent, item);
  EXPECT_EQ(acl.acltdtReceiveTensor(channel, received, 0), Acl::kQueueEmpty);
  for (value = 2; value < 4; ++value) EXPECT_EQ(acl.acltdtSendTensor(channel, sent, 0), 0);
  EXPECT_EQ(acl.acltdtSendTensor(channel, sent, 1), Acl::kQueueFull);
  ASSERT_EQ(acl.acltdtReceiveTensor(channel, received, -1), 0);
  void* got = acl.acltdtGetDataItem(received, 0);
  EXPECT_EQ(*static_cast<int64_t*>(acl.acltdtGetDataAddrFromItem(got)), 2);
  EXPECT_NE(acl.acltdtDestroyDataItem(got), 0);
  EXPECT_NE(acl.acltdtAddDataItem(received, item), 0);
  EXPECT_EQ(acl.Find<int(void*)>("acltdtCleanChannel")(channel), 0);

  auto waiter = std::async(std::launch::async,
                           [&] { return acl.acltdtReceiveTensor(channel, received, -1); });
  EXPECT_EQ(acl.Find<int(void*)>("acltdtStopChannel")(channel), 0);
  EXPECT_EQ(waiter.wait_for(kBrief), std::future_status::timeout);
  EXPECT_EQ(acl.acltdtSendTensor(channel, sent, 0), 0);
  EXPECT_EQ(waiter.get(), 0);

  acl.acltdtDestroyDataItem(item);
  EXPECT_NE(acl.acltdtSendTensor(channel, sent, 0), 0);
  EXPECT_EQ(acl.acltdtDestroyDataset(sent) + acl.acltdtDestroyDataset(received), 0);
  EXPECT_EQ(acl.acltdtDestroyChannel(channel), 0);
  EXPECT_NE(acl.acltdtDestroyChannel(channel), 0);
  misuses_ += 6;
}

using SharedMemory = WithEmulatedAcl;

TEST_F(SharedMemory, IsMappedInEachChipsWay) {
  for (const char* chip : {"Ascend910B3", "Ascend910_9391"}) {
    setenv("MXREC_EMULATE_CHIP", chip, 1);
    const auto queue = CardQueues("h2d", 1, 100).first;
    EXPECT_EQ(SharedQueue::At(queue->address()), queue);
    EXPECT_EQ(Count("emulatedLiveHandles"), chip[9] == 'B' ? 1 : 2);
  }
  setenv("MXREC_EMULATE_CHIP", "Ascend910A", 1);
  EXPECT_FAILS_WITH("only the 910B and 910_93", CardQueues("h2d", 1, 100));
  unsetenv("MXREC_EMULATE_CHIP");
}

TEST(SharedQueue, TakesItsLargestMessageWhereverItsFrontIs) {
  const int64_t floats = 5000;
  const auto queue = SharedQueue::Make(2, SharedQueue::BytesToCarry(floats * sizeof(float)));
  const auto pass = [&](int64_t rows) {
    return queue->Put(rows, 1, kPoll, [&](float* to) { std::fill_n(to, rows, 1.0f); }) &&
           queue->Take(SharedQueue::Side::kDevice, kPoll, [](const float*, int64_t, int64_t) {});
  };
  for (int64_t rows = 0; rows <= floats; rows += 50) {
    queue->Reopen(2);
    ASSERT_TRUE(pass(rows) && pass(floats) && pass(floats)) << rows;
  }
  EXPECT_FAILS_WITH("more than half", pass(2 * floats));
}

TEST(SharedQueue, KeepsToTheStartOfItsMemoryAndRefusesDamage) {
  const auto queue = SharedQueue::Make(2, 1 << 24);
  auto* words = reinterpret_cast<uint64_t*>(queue->address());
  const auto put = [&] { return queue->Put(10, 10, kPoll, [](float*) {}); };
  const auto take = [&](SharedQueue::Side side) {
    return queue->Take(side, kPoll, [](const float*, int64_t, int64_t) {});
  };
  ASSERT_TRUE(put());
  for (int i = 0; i < 100; ++i) {
    ASSERT_TRUE(put() && take(SharedQueue::Side::kHost));
    ASSERT_LT(words[5], 4096u);
  }
  queue->Reopen(2);
  ASSERT_TRUE(put());
  words[16 + 6] = 0;  // The item's ready bytes, which only a device waits for.
  EXPECT_FALSE(take(SharedQueue::Side::kDevice));
  words[16 + 3] = uint64_t{1} << 61;  // Its rows.
  EXPECT_FAILS_WITH("is damaged", take(SharedQueue::Side::kHost));
  words[4] = 1 << 24;  // The front.
  EXPECT_FAILS_WITH("is damaged", take(SharedQueue::Side::kHost));
}

TEST(SwapTables, SendsTheOldRecordsAndChangesNothingOnAnError) {
  ChannelOptions options;
  options.shared_memory = true;
  SharedChannel down(options);
  options.direction = Direction::kToHost;
  SharedChannel up(options);
  std::vector<float> weights = {0, 1, 4, 5}, slots = {2, 3, 6, 7};
  const std::vector<int64_t> rows = {0, 1, 2};
  const auto swap = [&](RowList in, RowList out) {
    SwapTables({{weights.data(), slots.data()}, 2, 2}, in, *SharedQueue::At(down.address()), out,
               *SharedQueue::At(up.address()), kBrief);
  };
  EXPECT_FAILS_WITH("swap_in_index has row 2", swap({rows.data(), 3}, {}));
  EXPECT_FAILS_WITH("for the host to put its records in", swap({rows.data(), 1}, {}));
  down.Send(Matrix(1, 4, 10), kPoll);
  EXPECT_FAILS_WITH("has 1 of 4", swap({rows.data(), 2}, {}));
  EXPECT_FAILS_WITH("for the host to take earlier records", swap({rows.data(), 1}, {}));
  up.Clear();
  swap({rows.data() + 1, 1}, {rows.data(), 2});
  EXPECT_TRUE(IsMatrix(up.Receive(kPoll), 2, 4, 0));
  EXPECT_EQ(weights, (std::vector<float>{0, 1, 10, 11}));
  EXPECT_EQ(slots, (std::vector<float>{2, 3, 12, 13}));
}

}  // namespace
}  // namespace mxrec::channels
