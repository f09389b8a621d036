// The three exchanges of a step on several ranks. Each is an op that sends, and MxRecReceive.
//
// Those that send begin with the same inputs and outputs: the exchange's name and a token; a
// ticket, which is the errand's number and the run's, and whether Python must see the errand
// through first.

#include "engine/base/stages.h"
#include "engine/ranks/errands.h"
#include "engine/ranks/routing.h"
#include "tf/kernel.h"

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

Asked AskedOf(const Tensor& positions, const Tensor& received, size_t fetched) {
  return {positions.data<int32_t>(), positions.size(), SizesIn(received, false), fetched};
}

template <typename T>
void Output(Context& context, int index, const Bytes& bytes, Shape shape) {
  context.adopt(index, shape, bytes.as<T>(), bytes.data);
}

void Send(Context& context, std::string form, std::vector<Column> columns, Receiver receiver) {
  const Tensor token = context.input(1);
  token.ExpectSize(2, "a token");
  const auto errand = Errand::Make(context.input(0).text(), std::move(form), std::move(columns),
                                   token.data<int64_t>()[0]);
  // With the token, so that it is not freed before the errand can claim it.
  errand->attached = std::make_shared<Receiver>(
      [token, receiver = std::move(receiver)](Context& out, const std::vector<Gathered>& got) {
        receiver(out, got);
      });
  int64_t* ticket = context.output<int64_t>(0, {2}, errand);
  ticket[0] = errand->number();
  ticket[1] = context.step();
  *context.output<bool>(1, {}) = !errand->Try();
}

// For each group it receives keys, counts, each rank's time and the keys from each rank. Last,
// which `wishes` any rank has. A group's `counts` are empty on all ranks or on none that has keys.
void SendKeys(Context& context) {
  enum { kKeys, kCounts, kSizes, kTimes, kLists };
  const Groups groups(context, 3, kLists);
  const Tensor wishes = context.input(2);
  const size_t ranks = TheExchanges().ranks(), noted = groups.size() + wishes.size();
  const Bytes notes = Bytes::Allocate(noted * sizeof(int64_t));
  std::copy_n(wishes.data<bool>(), wishes.size(), notes.as<int64_t>() + groups.size());
  std::vector<Column> columns;
  for (int g = 0; g < groups.size(); ++g) {
    const Tensor &counts = groups.at(kCounts, g), &times = groups.at(kTimes, g);
    const std::vector<int32_t> sizes = SizesIn(groups.at(kSizes, g), true);
    columns.push_back(ColumnOf<Key>(groups.at(kKeys, g), sizes));
    columns.push_back(ColumnOf<int32_t>(counts, counts.size() ? sizes : std::vector<int32_t>()));
    notes.as<int64_t>()[g] = TimeOf(times.data<int64_t>(), times.size());
  }
  columns.push_back(Column::ToAll(notes, notes.size, 1, ranks));
  const int count = groups.size();
  const std::string form =
      "keys of " + std::to_string(count) + " groups, with " + std::to_string(noted) + " notes";
  Send(context, form, std::move(columns), [=](Context& out, const std::vector<Gathered>& got) {
    const int64_t* all_notes = got.back().Join().as<int64_t>();
    const auto of_each_rank = [&](size_t note, int64_t* values) {
      for (size_t r = 0; r < ranks; ++r) values[r] = all_notes[r * noted + note];
    };
    for (int g = 0; g < count; ++g) {
      const Gathered &keys = got[2 * g], &counts = got[2 * g + 1];
      Output<Key>(out, 4 * g, keys.Join(), {static_cast<int64_t>(keys.rows())});
      Output<int32_t>(out, 4 * g + 1, counts.Join(), {static_cast<int64_t>(counts.rows())});
      of_each_rank(g, out.output<int64_t>(4 * g + 2, {static_cast<int64_t>(ranks)}));
      int32_t* sizes = out.output<int32_t>(4 * g + 3, {static_cast<int64_t>(ranks)});
      for (size_t r = 0; r < ranks; ++r) sizes[r] = static_cast<int32_t>(keys.pieces[r].rows);
    }
    bool* wished = out.output<bool>(4 * count, {static_cast<int64_t>(noted - count)});
    std::vector<int64_t> votes(ranks);
    for (size_t i = count; i < noted; ++i) {
      of_each_rank(i, votes.data());
      wished[i - count] = std::count(votes.begin(), votes.end(), 1) != 0;
    }
  });
}

// For each group it receives the rows of the keys that this rank sent, and which were found.
void SendRows(Context& context) {
  enum { kValues, kFound, kPositions, kReceived, kLists };
  const Groups groups(context, 2, kLists);
  std::string form = "rows of dim";
  std::vector<Column> columns;
  std::vector<Asked> asked;
  for (int g = 0; g < groups.size(); ++g) {
    const Matrix values = groups.at(kValues, g).matrix();
    const Tensor& found = groups.at(kFound, g);
    found.ExpectSize(values.rows, "the flags of fetched rows");
    asked.push_back(AskedOf(groups.at(kPositions, g), groups.at(kReceived, g), values.rows));
    for (Column& column : RowColumns(asked[g], values, found.data<bool>(), TheExchanges().rank())) {
      columns.push_back(std::move(column));
    }
    form += " " + std::to_string(values.dim);
  }
  Send(context, form, std::move(columns), [=](Context& out, const std::vector<Gathered>& got) {
    for (int g = 0; g < groups.size(); ++g) {
      const Matrix values = groups.at(kValues, g).matrix();
      FillOwnRows(asked[g], values, groups.at(kFound, g).data<bool>(), &got[2 * g]);
      const auto n = static_cast<int64_t>(got[2 * g].rows());
      Output<float>(out, 2 * g, got[2 * g].bytes, {n, static_cast<int64_t>(values.dim)});
      Output<bool>(out, 2 * g + 1, got[2 * g + 1].bytes, {n});
    }
  });
}

// For each group it receives cache rows and their sums over the ranks, as from MxRecSumGradients.
void SendGradients(Context& context) {
  enum { kPlaces, kSums, kSent, kPositions, kReceived, kRows, kLists };
  const Groups groups(context, 2, kLists);
  std::string form = "gradients of dim";
  std::vector<Column> columns;
  std::vector<Asked> asked;
  for (int g = 0; g < groups.size(); ++g) {
    const Tensor &places = groups.at(kPlaces, g), &sums = groups.at(kSums, g);
    const size_t dim = sums.matrix().dim;
    places.ExpectSize(sums.matrix().rows, "a gradient's places");
    asked.push_back(
        AskedOf(groups.at(kPositions, g), groups.at(kReceived, g), groups.at(kRows, g).size()));
    for (Column& column :
         GradientColumns(places.data<int32_t>(), places.size(), BytesIn<float>(sums), dim,
                         SizesIn(groups.at(kSent, g), true), TheExchanges().ranks())) {
      columns.push_back(std::move(column));
    }
    form += " " + std::to_string(dim);
  }
  Send(context, form, std::move(columns), [=](Context& out, const std::vector<Gathered>& got) {
    StageTimer timer(Stage::kSum);
    for (int g = 0; g < groups.size(); ++g) {
      std::vector<int32_t> positions;
      const std::vector<GradientTerm> terms = GradientTerms(asked[g], &got[2 * g], &positions);
      const Tensor& rows = groups.at(kRows, g);
      const GradientSum sum(rows.data<int32_t>(), rows.size(), terms);
      const auto size = static_cast<int64_t>(sum.size());
      const size_t dim = groups.at(kSums, g).matrix().dim;
      int32_t* summed_rows = out.output<int32_t>(2 * g, {size});
      sum.Write(dim, summed_rows, out.output_rows(2 * g + 1, size, dim));
    }
  });
}

void Receive(Context& context) {
  const Tensor ticket = context.input(0);
  ticket.ExpectSize(2, "a ticket");
  const auto errand = Errand::Find(ticket.data<int64_t>()[0]);
  const auto receiver = std::static_pointer_cast<Receiver>(std::exchange(errand->attached, {}));
  if (!receiver) Fail(Code::kFailedPrecondition, "An exchange can be received only once.");
  (*receiver)(context, errand->TakeResult());
}

const bool kExchangeOpsRegistered[] = {
    Register<SendKeys>({"MxRecSendKeys",
                        Effects::kStateful,
                        {"purpose: uint8", "token: int64", "wishes: bool", "keys: G * int64",
                         "counts: G * int32", "sizes: G * int32", "times: G * int64"},
                        {"ticket: int64", "pending: bool"},
                        {"G: int >= 1"}}),
    Register<SendRows>({"MxRecSendRows",
                        Effects::kStateful,
                        {"purpose: uint8", "token: int64", "values: G * float", "found: G * bool",
                         "positions: G * int32", "received: G * int32"},
                        {"ticket: int64", "pending: bool"},
                        {"G: int >= 1"}}),
    Register<SendGradients>(
        {"MxRecSendGradients",
         Effects::kStateful,
         {"purpose: uint8", "token: int64", "places: G * int32", "sums: G * float",
          "sent: G * int32", "positions: G * int32", "received: G * int32", "rows: G * int32"},
         {"ticket: int64", "pending: bool"},
         {"G: int >= 1"}}),
    Register<Receive>(
        {"MxRecReceive", Effects::kStateful, {"ticket: int64"}, {"results: T"}, {"T: list(type)"}}),
};

}  // namespace
}  // namespace mxrec::tf
