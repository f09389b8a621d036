// Queues of messages between the host and a device's step. See docs/channels.md.

#pragma once

#include <algorithm>
#include <chrono>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "engine/base/bytes.h"
#include "engine/base/error.h"

namespace mxrec::channels {

using Timeout = std::chrono::milliseconds;  // Zero polls.
using Dims = std::vector<int64_t>;

// The values are acltdt's.
enum class DataType : int32_t {
  kFloat = 0,
  kHalf = 1,
  kInt8 = 2,
  kInt32 = 3,
  kUint8 = 4,
  kInt16 = 6,
  kUint16 = 7,
  kUint32 = 8,
  kInt64 = 9,
  kUint64 = 10,
  kDouble = 11,
  kBool = 12,
};

struct TypeInfo {
  DataType type;
  const char* name;  // NumPy's.
  size_t bytes;
  int tensorflow;  // Its number there.
};
const std::vector<TypeInfo>& DataTypes();
const TypeInfo& InfoOf(DataType type);  // Throws for a number that is no type.

constexpr DataType TypeOf(const float*) { return DataType::kFloat; }
constexpr DataType TypeOf(const int32_t*) { return DataType::kInt32; }
constexpr DataType TypeOf(const uint8_t*) { return DataType::kUint8; }
constexpr DataType TypeOf(const int64_t*) { return DataType::kInt64; }

// One tensor. Copies share its bytes, which nobody changes once it is sent.
struct Item {
  DataType type = DataType::kFloat;
  Dims dims;
  Bytes bytes;

  // Not filled.
  static Item Allocate(DataType type, Dims dims);
  template <typename T>
  static Item Allocate(Dims dims) {
    return Allocate(TypeOf(static_cast<T*>(nullptr)), std::move(dims));
  }
  // A copy, of rank 1.
  template <typename T>
  static Item Of(const std::vector<T>& values) {
    Item item = Allocate<T>({static_cast<int64_t>(values.size())});
    std::copy(values.begin(), values.end(), item.data<T>());
    return item;
  }

  // Throws if the item has another type.
  template <typename T>
  T* data() const {
    ExpectType(TypeOf(static_cast<T*>(nullptr)));
    return bytes.as<T>();
  }
  size_t size() const { return bytes.size / InfoOf(type).bytes; }  // In elements.
  void ExpectType(DataType expected) const;
  void CheckSize() const;        // Throws unless `bytes` is as long as `dims` say.
  std::string Describe() const;  // As "float32 [3, 8]".
};

struct Message {
  enum class Kind { kTensors = 0, kEndOfSequence = 1, kAbnormal = 2 };

  Kind kind = Kind::kTensors;
  std::vector<Item> items;  // At least one, in a message of tensors.
  // Of an abnormal message. acltdt carries neither.
  Code code = Code::kInternal;
  std::string text;

  static Message Of(std::vector<Item> items) {
    return {Kind::kTensors, std::move(items), Code::kInternal, {}};
  }
  static Message EndOfSequence() { return {Kind::kEndOfSequence, {}, Code::kInternal, {}}; }
  static Message Abnormal(Code code, std::string text) {
    return {Kind::kAbnormal, {}, code, std::move(text)};
  }

  void Check() const;  // Throws if it cannot be sent.
};

// A bounded first-in, first-out queue. Thread-safe. Join its users' threads before destroying it.
class Channel {
 public:
  virtual ~Channel() = default;

  // False if the channel stayed full, and then nothing was sent.
  virtual bool Send(const Message& message, Timeout timeout) = 0;
  // Nothing if the channel stayed empty.
  virtual std::optional<Message> Receive(Timeout timeout) = 0;
  // Drops the messages that wait, whichever way they go.
  virtual void Clear() = 0;
  virtual size_t Size() = 0;
  // From now on Send throws kFailedPrecondition with `reason`, and so does a Receive that finds
  // nothing. Those that are waiting do so within 50 ms. In the process that includes the step's
  // ops.
  virtual void Close(const std::string& reason) = 0;
};

enum class Transport { kProcess, kAcltdt };
enum class Direction { kToDevice, kToHost };

struct ChannelOptions {
  Transport transport = Transport::kProcess;
  std::string name;  // At most 127 bytes.
  Direction direction = Direction::kToDevice;
  size_t capacity = 2;  // In messages: 2 to 8192, or to 50 in shared memory.
  int32_t device = 0;
  // The planner's number, by which the step's ops find a channel in the process. Names in acltdt
  // are the card's, and have no scope.
  int64_t scope = 0;
  // A queue in shared memory takes the channel's place. Each of its messages is one float32 matrix,
  // so it carries no end of sequence and nothing abnormal.
  bool shared_memory = false;
};

// Makes the channel, empty, and gives the host's end. It lasts as long as that. Throws if the name
// is in use.
std::shared_ptr<Channel> OpenChannel(const ChannelOptions& options);
// The step's end of a channel in the process. Throws if there is none.
std::shared_ptr<Channel> FindInProcess(int64_t scope, const std::string& name);

}  // namespace mxrec::channels
