// The three exchanges of a step on several ranks. Each is an op that sends, and MxRecReceive.
//
// Those that send begin with the same inputs and outputs: the exchange's name and a sentinel; the
// request's id, which is its number and the run's, and whether Python must see it through first.

#include "engine/base/stages.h"
#include "engine/math/gradient_sort.h"
#include "engine/ranks/all_to_all.h"
#include "engine/ranks/encoding.h"
#include "engine/ranks/pending_exchange.h"
#include "tf/kernel.h"
#include "tf/lazy_rows.h"

namespace mxrec::tf {
namespace {

// Sets the outputs of MxRecReceive.
using Receiver = std::function<void(Context&, const std::vector<Gathered>&)>;

// The inputs after the first `skipped`, as `lists` lists with a tensor for each group.
class Groups {
 public:
  Groups(Context& context, int skipped, int lists) : size_((context.inputs() - skipped) / lists) {
    for (int i = skipped; i < context.inputs(); ++i) tensors_.push_back(context.input(i));
  }
  int size() const { return size_; }
  const Tensor& at(int list, int group) const { return tensors_[list * size_ + group]; }

 private:
  int size_;
  std::vector<Tensor> tensors_;
};

template <typename T>
Bytes BytesIn(const Tensor& tensor) {
  return Bytes::Lent(tensor.data<T>(), tensor.size() * sizeof(T), std::make_shared<Tensor>(tensor));
}

// One for each rank, or none if every rank gets every key.
std::vector<int32_t> SizesIn(const Tensor& sizes, bool may_be_empty) {
  if (sizes.size() != 0 || !may_be_empty) sizes.ExpectSize(TheExchanges().ranks(), "keys by rank");
  return {sizes.data<int32_t>(), sizes.data<int32_t>() + sizes.size()};
}

template <typename T>
Column ColumnOf(const Tensor& values, const std::vector<int32_t>& sizes) {
  const size_t ranks = TheExchanges().ranks();
  if (sizes.empty()) return Column::ToAll(BytesIn<T>(values), sizeof(T), values.size(), ranks);
  CheckSizes(sizes, values.size());
  return Column::Split(BytesIn<T>(values), sizeof(T), sizes.data(), ranks);
}

RequestedKeys RequestedKeysOf(const Tensor& inverse, const Tensor& received, size_t fetched) {
  return {inverse.data<int32_t>(), inverse.size(), SizesIn(received, false), fetched};
}

// An op that is `typed` has one more input after the sentinel: the dtype that each group sends.
std::vector<DType> DTypesIn(Context& context, bool is_typed, int groups) {
  std::vector<DType> dtypes(groups, DType::kFloat32);
  if (!is_typed) return dtypes;
  const Tensor numbers = context.input(2);
  numbers.ExpectSize(groups, "the groups' dtypes");
  std::transform(numbers.data<int32_t>(), numbers.data<int32_t>() + groups, dtypes.begin(),
                 DTypeOf);
  return dtypes;
}

std::string InSignature(size_t dim, DType dtype) {
  if (dim == 0) Fail(Code::kInvalidArgument, "Rows of dim 0 cannot be exchanged.");
  const std::string text = " " + std::to_string(dim);
  return dtype == DType::kFloat32 ? text : text + " as " + NameOf(dtype);
}

template <typename T>
void Output(Context& context, int index, const Bytes& bytes, Shape shape) {
  context.adopt(index, shape, bytes.as<T>(), bytes.data);
}

struct Request : PendingExchange {
  Request(std::string name, std::string signature, std::vector<Column> columns,
          const Tensor& sentinel, Receiver receiver)
      : PendingExchange(std::move(name), std::move(signature), std::move(columns),
                        sentinel.data<int64_t>()[0]),
        sentinel(sentinel),
        receiver(std::move(receiver)) {}

  const Tensor sentinel;  // So that it is not freed before the exchange can consume it.
  Receiver receiver;
};

void Send(Context& context, std::string signature, std::vector<Column> columns, Receiver receiver) {
  const Tensor sentinel = context.input(1);
  sentinel.ExpectSize(2, "a sentinel");
  const auto request = std::make_shared<Request>(context.input(0).text(), std::move(signature),
                                                 std::move(columns), sentinel, std::move(receiver));
  int64_t* id = context.output<int64_t>(0, {2}, request);
  id[0] = PendingExchange::Register(request);
  id[1] = context.step();
  *context.output<bool>(1, {}) = !request->Try();
}

// For each group it receives keys, counts, each rank's time and the keys from each rank. Last,
// the votes, ORed over the ranks. A group's `counts` are empty on all ranks or none with keys.
void SendKeys(Context& context) {
  enum { kKeys, kCounts, kSizes, kTimes, kLists };
  const Groups groups(context, 3, kLists);
  const Tensor votes = context.input(2);
  const size_t rank = TheExchanges().rank();
  const size_t ranks = TheExchanges().ranks(), scalar_count = groups.size() + votes.size();
  // Every rank gets each group's time, and then the votes.
  const Bytes scalars = Bytes::Allocate(scalar_count * sizeof(int64_t));
  std::copy_n(votes.data<bool>(), votes.size(), scalars.as<int64_t>() + groups.size());
  std::vector<Column> columns;
  std::vector<Bytes> own;
  for (int g = 0; g < groups.size(); ++g) {
    const Tensor &counts = groups.at(kCounts, g), &times = groups.at(kTimes, g);
    const std::vector<int32_t> sizes = SizesIn(groups.at(kSizes, g), true);
    const Column of_keys = ColumnOf<Key>(groups.at(kKeys, g), sizes);
    const Column of_counts =
        ColumnOf<int32_t>(counts, counts.size() ? sizes : std::vector<int32_t>());
    columns.insert(columns.end(),
                   {Compacted<Key>(of_keys, rank), Compacted<int32_t>(of_counts, rank)});
    own.insert(own.end(), {of_keys.piece(rank), of_counts.piece(rank)});
    scalars.as<int64_t>()[g] = TimeOf(times.data<int64_t>(), times.size());
  }
  columns.push_back(Column::ToAll(scalars, scalars.size, 1, ranks));
  const int count = groups.size();
  const std::string signature = "keys of " + std::to_string(count) + " groups, with " +
                                std::to_string(votes.size()) + " votes";
  Send(context, signature, std::move(columns), [=](Context& out, const std::vector<Gathered>& got) {
    const int64_t* all_scalars = got.back().Join().as<int64_t>();
    const auto of_each_rank = [&](size_t scalar, int64_t* values) {
      for (size_t r = 0; r < ranks; ++r) values[r] = all_scalars[r * scalar_count + scalar];
    };
    for (int g = 0; g < count; ++g) {
      const Column keys = Restored<Key>(got[2 * g], own[2 * g]);
      const Column counts = Restored<int32_t>(got[2 * g + 1], own[2 * g + 1]);
      Output<Key>(out, 4 * g, keys.bytes, {static_cast<int64_t>(keys.rows())});
      Output<int32_t>(out, 4 * g + 1, counts.bytes, {static_cast<int64_t>(counts.rows())});
      of_each_rank(g, out.output<int64_t>(4 * g + 2, {static_cast<int64_t>(ranks)}));
      int32_t* sizes = out.output<int32_t>(4 * g + 3, {static_cast<int64_t>(ranks)});
      for (size_t r = 0; r < ranks; ++r) sizes[r] = static_cast<int32_t>(keys.pieces[r].rows);
    }
    bool* any_voted = out.output<bool>(4 * count, {static_cast<int64_t>(scalar_count - count)});
    std::vector<int64_t> by_rank(ranks);
    for (size_t i = count; i < scalar_count; ++i) {
      of_each_rank(i, by_rank.data());
      any_voted[i - count] = std::count(by_rank.begin(), by_rank.end(), 1) != 0;
    }
  });
}

// For each group it receives the rows of the keys that this rank sent, and which were found.
template <bool kIsTyped>
void SendRows(Context& context) {
  enum { kValues, kFound, kInverse, kReceived, kLists };
  const Groups groups(context, 2 + kIsTyped, kLists);
  const std::vector<DType> dtypes = DTypesIn(context, kIsTyped, groups.size());
  std::string signature = "rows of dim";
  std::vector<Column> columns;
  std::vector<OwnedRows> owned;
  for (int g = 0; g < groups.size(); ++g) {
    WithUniqueRows(groups.at(kValues, g), [&](Matrix values) {
      const Tensor& found = groups.at(kFound, g);
      found.ExpectSize(values.rows, "the flags of fetched rows");
      signature += InSignature(values.dim, dtypes[g]);
      owned.push_back(
          {RequestedKeysOf(groups.at(kInverse, g), groups.at(kReceived, g), values.rows), values,
           found.data<bool>(), dtypes[g]});
      for (Column& column : RowColumns(owned[g], TheExchanges().rank())) {
        columns.push_back(std::move(column));
      }
    });
  }
  Send(context, signature, std::move(columns), [=](Context& out, const std::vector<Gathered>& got) {
    for (int g = 0; g < groups.size(); ++g) {
      WithUniqueRows(groups.at(kValues, g), [&](Matrix values) {
        OwnedRows now = owned[g];
        now.values = values;  // Lazy rows may have left the cache meanwhile.
        const ReceivedRows rows = ReceiveRows(now, &got[2 * g]);
        const auto n = static_cast<int64_t>(rows.found.size);
        Output<float>(out, 2 * g, rows.values, {n, static_cast<int64_t>(values.dim)});
        Output<bool>(out, 2 * g + 1, rows.found, {n});
      });
    }
  });
}

// For each group it receives cache rows and their sums over the ranks, as from MxRecSumGradients.
// The typed op can be asked for lazy sums.
template <bool kIsTyped>
void SendGradients(Context& context) {
  enum { kIndices, kSums, kSent, kInverse, kReceived, kRows, kLists };
  const Groups groups(context, 2 + 2 * kIsTyped, kLists);
  const bool is_lazy = kIsTyped && context.input(3).scalar<bool>();
  const std::vector<DType> dtypes = DTypesIn(context, kIsTyped, groups.size());
  std::string signature = "gradients of dim";
  std::vector<Column> columns;
  std::vector<RequestedKeys> requested;
  for (int g = 0; g < groups.size(); ++g) {
    const Tensor &indices = groups.at(kIndices, g), &sums = groups.at(kSums, g);
    const size_t dim = sums.matrix().dim;
    indices.ExpectSize(sums.matrix().rows, "a gradient's indices");
    signature += InSignature(dim, dtypes[g]);
    requested.push_back(RequestedKeysOf(groups.at(kInverse, g), groups.at(kReceived, g),
                                        groups.at(kRows, g).size()));
    for (Column& column :
         GradientColumns(indices.data<int32_t>(), indices.size(), BytesIn<float>(sums), dim,
                         dtypes[g], SizesIn(groups.at(kSent, g), true), TheExchanges().ranks())) {
      columns.push_back(std::move(column));
    }
  }
  Send(context, signature, std::move(columns), [=](Context& out, const std::vector<Gathered>& got) {
    StageTimer timer(Stage::kSum);
    for (int g = 0; g < groups.size(); ++g) {
      const size_t dim = groups.at(kSums, g).matrix().dim;
      const ReceivedGradients gradients(requested[g], &got[2 * g], dim, dtypes[g]);
      const Tensor& rows = groups.at(kRows, g);
      if (!is_lazy) {
        out.output_sums(2 * g, {rows.data<int32_t>(), rows.size(), gradients.by_rank()}, dim);
        continue;
      }
      const GradientSort sum(rows.data<int32_t>(), rows.size(), gradients.by_rank());
      int32_t* summed_rows = out.output<int32_t>(2 * g, {static_cast<int64_t>(sum.size())});
      OutputLazy(out, 2 * g + 1, {nullptr, sum.Arrange(dim, summed_rows), {}, gradients.memory()});
    }
  });
}

void Receive(Context& context) {
  const Tensor id = context.input(0);
  id.ExpectSize(2, "a request's id");
  const auto request =
      std::static_pointer_cast<Request>(PendingExchange::Find(id.data<int64_t>()[0]));
  const Receiver receiver = std::exchange(request->receiver, nullptr);
  if (!receiver) Fail(Code::kFailedPrecondition, "An exchange can be received only once.");
  receiver(context, request->TakeResult());
}

const bool kExchangeOpsRegistered[] = {
    StatefulOp<SendKeys>("MxRecSendKeys",
                         {"purpose: uint8", "token: int64", "wishes: bool", "keys: G * int64",
                          "counts: G * int32", "sizes: G * int32", "times: G * int64"},
                         {"ticket: int64", "pending: bool"}),
    StatefulOp<SendRows<false>>("MxRecSendRows",
                                {"purpose: uint8", "token: int64", "values: G * float",
                                 "found: G * bool", "positions: G * int32", "received: G * int32"},
                                {"ticket: int64", "pending: bool"}),
    StatefulOp<SendGradients<false>>(
        "MxRecSendGradients",
        {"purpose: uint8", "token: int64", "places: G * int32", "sums: G * float",
         "sent: G * int32", "positions: G * int32", "received: G * int32", "rows: G * int32"},
        {"ticket: int64", "pending: bool"}),
    StatefulOp<SendRows<true>>(
        "MxRecSendRowsAs",
        {"purpose: uint8", "token: int64", "dtypes: int32", "values: G * float", "found: G * bool",
         "positions: G * int32", "received: G * int32"},
        {"ticket: int64", "pending: bool"}),
    StatefulOp<SendGradients<true>>(
        "MxRecSendGradientsAs",
        {"purpose: uint8", "token: int64", "dtypes: int32", "lazy: bool", "places: G * int32",
         "sums: G * float", "sent: G * int32", "positions: G * int32", "received: G * int32",
         "rows: G * int32"},
        {"ticket: int64", "pending: bool"}),
    StatefulOp<Receive>("MxRecReceive", {"ticket: int64"}, {"results: T"}),
};

}  // namespace
}  // namespace mxrec::tf
