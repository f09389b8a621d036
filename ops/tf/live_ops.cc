// Operations on a table between its steps. See engine/table/live.h.

#include "engine/table/live.h"
#include "tf/string_output.h"

namespace mxrec::tf {
namespace {

void AssignOp(Context& context) {
  const Tensor keys = context.input(1), rows = context.input(2);
  const Assignment assignment{keys.data<Key>(),
                              keys.shape(),
                              rows.data<float>(),
                              rows.shape(),
                              context.input(3).scalar<bool>(),
                              context.input(4).copy<int64_t>()};
  *context.output<int64_t>(0, {}) = AssignRows(*context.table(0), assignment);
}

void RemoveOp(Context& context) {
  const Tensor keys = context.input(1);
  *context.output<int64_t>(0, {}) = RemoveKeys(*context.table(0), keys.data<Key>(), keys.size());
}

void ExportOp(Context& context) {
  const auto table = context.table(0);
  const auto all = std::make_shared<ExportedRows>(ExportRows(*table));
  const int64_t n = all->size, dim = table->config().dim();
  OutputStrings(context, 2, std::exchange(all->strings, {}), table->config().name);
  if (n == 0) {
    context.output<Key>(0, {0});
    context.output<float>(1, {0, dim});
    return;
  }
  context.adopt(0, {n}, all->keys.as<Key>(), all);
  context.adopt(1, {n, dim}, all->rows.as<float>(), all);
}

void TopKOp(Context& context) {
  const auto table = context.table(0);
  const Tensor queries = context.input(1);
  const int64_t k = context.input(2).scalar<int64_t>();
  const Shape shape = SearchShape(table->config(), queries.shape(), k);
  float* scores = context.output<float>(0, shape);
  const Strings strings =
      SearchRows(*table, queries.data<float>(), queries.size() / table->config().dim(), k, scores,
                 context.output<Key>(1, shape));
  OutputStrings(context, 2, strings, table->config().name);
}

const bool kLiveOpsRegistered[] = {
    StatefulOp<AssignOp>(
        "MxRecAssign",
        {"handle: int64", "keys: int64", "rows: float", "cache_on_host: bool", "strings: int64"},
        {"added: int64"}),
    StatefulOp<RemoveOp>("MxRecRemove", {"handle: int64", "keys: int64"}, {"removed: int64"}),
    StatefulOp<ExportOp>("MxRecExport", {"handle: int64"},
                         {"keys: int64", "rows: float", "strings: uint8"}),
    StatefulOp<TopKOp>("MxRecTopK", {"handle: int64", "queries: float", "k: int64"},
                       {"scores: float", "keys: int64", "strings: uint8"}),
};

}  // namespace
}  // namespace mxrec::tf
