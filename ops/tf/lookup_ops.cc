// From keys to a lookup's result, and from its gradient back to one sum for each key.

#include <algorithm>

#include "engine/base/pages.h"
#include "engine/base/stages.h"
#include "engine/math/dedup.h"
#include "engine/math/gradient_sort.h"
#include "engine/staged/hints.h"
#include "tf/kernel.h"
#include "tf/lazy_rows.h"

namespace mxrec::tf {
namespace {

// `groups` has one of these for each group, whose lookups follow each other in `keys`.
struct GroupSettings {
  int64_t lookups;
  int64_t counts_wanted;
  int64_t read_ahead_table_id;  // 0 for none.
};

void Prepare(Context& context) {
  // tf.data runs its functions with negative step ids.
  StageTimer timer(Stage::kPrepare, context.step() < 0);
  thread_local Dedup dedup;
  const int lookups = context.inputs() - 1, groups = (context.outputs() - lookups) / 2;
  const Tensor all_settings = context.input(0);
  all_settings.ExpectSize(3 * groups, "the groups' settings");
  int next = 0;
  for (int group = 0; group < groups; ++group) {
    const int64_t* fields = all_settings.data<int64_t>() + 3 * group;
    const GroupSettings settings{fields[0], fields[1], fields[2]};
    std::vector<Tensor> keys;
    size_t total = 0;
    for (int i = 0; i < settings.lookups; ++i) {
      total += keys.emplace_back(context.input(1 + next + i)).size();
    }
    dedup.Begin(total);
    std::vector<int32_t*> inverse_indices;
    for (const Tensor& lookup : keys) {
      inverse_indices.push_back(context.output<int32_t>(2 * groups + next++, lookup.shape()));
      dedup.Add(lookup.data<Key>(), lookup.size(), inverse_indices.back());
    }
    const auto unique = static_cast<int64_t>(dedup.size());
    std::copy_n(dedup.keys(), unique, context.output<Key>(group, {unique}));
    int32_t* counts =
        context.output<int32_t>(groups + group, {settings.counts_wanted ? unique : 0});
    if (settings.counts_wanted) {
      std::fill_n(counts, unique, 0);
      for (size_t i = 0; i < keys.size(); ++i) {
        CountOccurrences(inverse_indices[i], keys[i].size(), counts);
      }
    }
    if (settings.read_ahead_table_id == 0) continue;
    const auto resource = TableResource::Find(settings.read_ahead_table_id);
    if (const auto table = resource ? resource->latest() : nullptr) {
      staged::Hint(*table, dedup.keys(), settings.counts_wanted ? counts : nullptr, unique);
    }
  }
  if (next != lookups) Fail(Code::kInvalidArgument, "Some keys belong to no group.");
}

Occurrences OccurrencesOf(const Tensor& inverse_indices, size_t unique) {
  CheckIndices(inverse_indices.data<int32_t>(), inverse_indices.size(), unique,
               "A key's inverse index");
  return {inverse_indices.size(), inverse_indices.data<int32_t>()};
}

// Empty `weights` are all ones.
Occurrences InBags(Occurrences keys, const Tensor& bags, const Tensor& weights, size_t bag_count) {
  bags.ExpectSize(keys.n, "the bags of a pooled lookup");
  keys.bags = bags.data<int32_t>();
  CheckIndices(keys.bags, keys.n, bag_count, "In a pooled lookup, the bag");
  if (weights.size() != 0) {
    weights.ExpectSize(keys.n, "the weights of a pooled lookup");
    keys.weights = weights.data<float>();
  }
  return keys;
}

void WriteOut(Context& context) {
  const Tensor values = context.input(0);
  const std::shared_ptr<LazyRows> lazy = LazyIn(values);
  if (lazy == nullptr) return context.forward(0, values);
  StageTimer timer(lazy->fetched ? Stage::kGather : Stage::kSum);
  if (const auto& sums = lazy->sums) {
    return sums->SumAll(context.output_rows(0, sums->size(), sums->dim()));
  }
  lazy->fetched->Read([&](Matrix rows) {
    float* out = context.output_rows(0, rows.rows, rows.dim);
    if (rows.order != nullptr) return CopyAllRows(rows, out);
    std::copy_n(rows.data, rows.rows * rows.dim, out);
  });
}

void Expand(Context& context) {
  StageTimer timer(Stage::kExpand);
  WithUniqueRows(context.input(0), [&](Matrix values) {
    const Tensor inverse_indices = context.input(1);
    const Occurrences keys = OccurrencesOf(inverse_indices, values.rows);
    Shape shape = inverse_indices.shape();
    shape.push_back(values.dim);
    // Not for every output: that gains nothing when pooled, and slows wide rows by a fifth.
    ExpectHeapBlocks(keys.n * values.dim * sizeof(float));
    GatherRows(values, keys.inverse_indices, keys.n, context.output<float>(0, shape));
  });
}

void Pool(Context& context) {
  StageTimer timer(Stage::kExpand);
  WithUniqueRows(context.input(0), [&](Matrix values) {
    const int64_t bags = context.input(4).scalar<int32_t>();
    float* out = context.output<float>(0, {bags, static_cast<int64_t>(values.dim)});
    const Occurrences keys = OccurrencesOf(context.input(1), values.rows);
    PoolRows(values, InBags(keys, context.input(2), context.input(3), bags), bags, out);
  });
}

void WeightGradient(Context& context) {
  const Matrix values = context.input(0).matrix(), gradient = context.input(4).matrix();
  context.input(4).ExpectSize(gradient.rows * values.dim, "a pooled lookup's gradient");
  const Occurrences keys = InBags(OccurrencesOf(context.input(1), values.rows), context.input(2),
                                  context.input(3), gradient.rows);
  PoolWeightGradient(values, keys, gradient,
                     context.output<float>(0, {static_cast<int64_t>(keys.n)}));
}

// A lookup with no bags has a gradient row for each key. One with no keys adds nothing.
template <bool kIsLazy>
void SumGradients(Context& context) {
  StageTimer timer(Stage::kSum);
  const Tensor rows = context.input(0);
  const int64_t dim = context.input(1).scalar<int32_t>();
  if (dim < 1) Fail(Code::kInvalidArgument, "A gradient cannot have dim ", dim, ".");
  const int count = (context.inputs() - 2) / 4;
  std::vector<LookupGradient> lookups;
  std::vector<Tensor> gradients;
  for (int i = 0; i < count; ++i) {
    Occurrences keys = OccurrencesOf(context.input(2 + i), rows.size());
    if (keys.n == 0) continue;
    const Tensor gradient = context.input(2 + count + i), bags = context.input(2 + 2 * count + i);
    if (bags.size() == 0) {
      gradient.ExpectSize(keys.n * dim, "a lookup's gradient");
    } else {
      keys = InBags(keys, bags, context.input(2 + 3 * count + i), gradient.size() / dim);
    }
    lookups.push_back({keys, gradient.data<float>()});
    gradients.push_back(gradient);
  }
  if (!kIsLazy) return context.output_sums(0, {rows.data<int32_t>(), rows.size(), lookups}, dim);
  const GradientSort sum(rows.data<int32_t>(), rows.size(), lookups);
  int32_t* summed_rows = context.output<int32_t>(0, {static_cast<int64_t>(sum.size())});
  OutputLazy(context, 1, {nullptr, sum.Arrange(dim, summed_rows), std::move(gradients)});
}

const Specs kSumInputs = {"rows: int32",          "dim: int32",      "positions: N * int32",
                          "gradients: N * float", "bags: N * int32", "weights: N * float"};
const Specs kSumOutputs = {"summed_rows: int32", "sums: float"};

const bool kLookupOpsRegistered[] = {
    PureOp<Prepare>("MxRecPrepare", {"settings: int64", "keys: N * int64"},
                    {"unique: G * int64", "counts: G * int32", "positions: N * int32"}),
    PureOp<Expand>("MxRecExpand", {"values: float", "positions: int32"}, {"rows: float"}),
    PureOp<Pool>(
        "MxRecPool",
        {"values: float", "positions: int32", "bags: int32", "weights: float", "bag_count: int32"},
        {"sums: float"}),
    PureOp<WeightGradient>(
        "MxRecPoolWeightGradient",
        {"values: float", "positions: int32", "bags: int32", "weights: float", "gradient: float"},
        {"weight_gradient: float"}),
    PureOp<SumGradients<false>>("MxRecSumGradients", kSumInputs, kSumOutputs),
    // Its `sums` are lazy, so it cannot be folded into a constant: see lazy_rows.h.
    StatefulOp<SumGradients<true>>("MxRecSortGradients", kSumInputs, kSumOutputs),
    PureOp<WriteOut>("MxRecWriteOut", {"values: float"}, {"rows: float"}),
};

}  // namespace
}  // namespace mxrec::tf
