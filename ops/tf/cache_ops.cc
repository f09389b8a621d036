// The ops that read and write a cache in host memory. Each serves one or more tables.

#include <algorithm>

#include "engine/base/parallel.h"
#include "tf/kernel.h"
#include "tf/lazy_rows.h"

namespace mxrec::tf {
namespace {

// Every group is counted before any is admitted, so their order does not matter.
template <bool kInPlace>
void Fetch(Context& context) {
  const int groups = context.outputs() / 3;
  for (int group = 0; group < groups; ++group) {
    const auto table = context.table(group);
    if (!table->config().keeps_history()) continue;
    const Tensor keys = context.input(groups + group), counts = context.input(2 * groups + group);
    const Tensor times = context.input(3 * groups + group);
    counts.ExpectSize(keys.size(), "the keys' counts");
    const int64_t time = TimeOf(times.data<int64_t>(), times.size());
    table->Observe(context.batch(group), keys.data<Key>(), counts.data<int32_t>(), keys.size(),
                   time);
  }
  int next_field = 4 * groups;
  std::vector<std::function<void()>> fetches;
  std::vector<std::shared_ptr<FetchedRows>> in_place(groups);
  for (int group = 0; group < groups; ++group) {
    const auto table = context.table(group);
    const TableConfig& config = table->config();
    const Tensor keys = context.input(groups + group);
    const auto n = static_cast<int64_t>(keys.size());
    float* values = kInPlace ? nullptr : context.output_rows(group, n, config.dim());
    int32_t* rows = context.output<int32_t>(groups + group, {n});
    bool* found = context.output<bool>(2 * groups + group, {n});
    const CacheBuffers buffers = context.cache_buffers(config, &next_field);
    fetches.emplace_back([=, &in_place, batch = context.batch(group)] {
      if (!kInPlace) return table->Fetch(batch, buffers, keys.data<Key>(), n, values, rows, found);
      in_place[group] = table->FetchInPlace(batch, buffers, keys.data<Key>(), n, rows, found);
    });
  }
  RunAll(fetches);
  for (int group = 0; kInPlace && group < groups; ++group)
    OutputLazy(context, group, {in_place[group], {}, {}});
}

void Read(Context& context) {
  const auto table = context.table(0);
  const Tensor keys = context.input(1);
  const auto n = static_cast<int64_t>(keys.size());
  float* values = context.output<float>(0, {n, table->config().dim()});
  table->Read(keys.data<Key>(), n, values, context.output<bool>(1, {n}));
}

void Update(Context& context) {
  const Tensor settings = context.input(0), parameters = context.input(1);
  settings.ExpectSize(3, "an update's settings");
  const int32_t algorithm = settings.data<int32_t>()[0], tables = settings.data<int32_t>()[2];
  OptimizerSpec optimizer =
      OptimizerSpec::From(algorithm, parameters.data<float>(), parameters.size());
  optimizer.skip_non_finite = settings.data<int32_t>()[1] != 0;
  if (tables < 1 || tables > context.inputs()) Fail(Code::kInvalidArgument, "No tables to update.");
  int next_field = 2 + 3 * tables;
  std::vector<std::function<void()>> updates;
  for (int i = 0; i < tables; ++i) {
    const auto table = context.table(2 + i);
    const Tensor rows = context.input(2 + tables + i),
                 gradients = context.input(2 + 2 * tables + i);
    const size_t dim = table->config().dim();
    const auto lazy = LazyIn(gradients);
    if (lazy == nullptr) {
      gradients.ExpectSize(rows.size() * dim, "a table's gradient");
    } else if (!lazy->sums || lazy->sums->size() != rows.size() || lazy->sums->dim() != dim ||
               optimizer.skip_non_finite) {
      Fail(Code::kInvalidArgument, "Table '", table->config().name,
           "' got the gradients of another update.");
    }
    const CacheBuffers buffers = context.cache_buffers(table->config(), &next_field, &optimizer);
    updates.emplace_back([=, batch = context.batch(2 + i)] {
      const int32_t* places = rows.data<int32_t>();
      if (lazy) return table->Update(batch, optimizer, buffers.fields, places, *lazy->sums);
      table->Update(batch, optimizer, buffers.fields, places, gradients.data<float>(), rows.size());
    });
  }
  if (next_field != context.inputs()) {
    Fail(Code::kInvalidArgument, "An update got more slots than its optimizer's formula has.");
  }
  RunAll(updates);
}

void Accumulate(Context& context) {
  const auto table = context.table(0);
  const Tensor rows = context.input(1), gradients = context.input(2);
  const int64_t dim = table->config().dim();
  gradients.ExpectSize(rows.size() * dim, "a table's gradient");
  const RowSums sums = table->Accumulate(
      context.batch(0), rows.data<int32_t>(), gradients.data<float>(), rows.size(),
      context.input(3).scalar<int64_t>(), context.input(4).scalar<int64_t>());
  const auto n = static_cast<int64_t>(sums.rows().size());
  std::copy(sums.rows().begin(), sums.rows().end(), context.output<int32_t>(0, {n}));
  std::copy(sums.sums().begin(), sums.sums().end(), context.output<float>(1, {n, dim}));
}

// The lease lasts as long as its tensor, which MxRecRelease holds until the update is done.
void Lease(Context& context) {
  *context.output<int32_t>(0, {}, context.table(0)->LeaseRows(context.batch(0))) = 0;
  context.forward(1, context.input(1));
}

void Release(Context&) {}

const Specs kFetchInputs = {"handles: G * int64", "keys: G * int64", "counts: G * int32",
                            "times: G * int64", "planes: P * float"};
const Specs kFetchOutputs = {"values: G * float", "rows: G * int32", "found: G * bool"};

const bool kCacheOpsRegistered[] = {
    StatefulOp<Fetch<false>>("MxRecFetch", kFetchInputs, kFetchOutputs),
    // Its `values` are lazy: see lazy_rows.h.
    StatefulOp<Fetch<true>>("MxRecFetchInPlace", kFetchInputs, kFetchOutputs),
    StatefulOp<Read>("MxRecRead", {"handle: int64", "keys: int64"},
                     {"values: float", "found: bool"}),
    // `settings` is the algorithm, whether to skip what is not finite, and the number of tables.
    StatefulOp<Update>("MxRecUpdate",
                       {"settings: int32", "parameters: float", "handles: T * int64",
                        "rows: T * int32", "gradients: T * float", "planes: P * float"},
                       {}),
    StatefulOp<Accumulate>(
        "MxRecAccumulate",
        {"handle: int64", "rows: int32", "gradients: float", "place: int64", "batches: int64"},
        {"summed_rows: int32", "sums: float"}),
    StatefulOp<Lease>("MxRecLease", {"handle: int64", "rows: int32"},
                      {"lease: int32", "leased_rows: int32"}),
    StatefulOp<Release>("MxRecRelease", {"lease: int32"}, {}),
};

}  // namespace
}  // namespace mxrec::tf
