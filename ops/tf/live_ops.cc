// Operations on a table between its steps. See engine/table/live.h.

#include "engine/table/live.h"
#include "tf/kernel.h"

namespace mxrec::tf {
namespace {

void AssignOp(Context& context) {
  const Tensor keys = context.input(1), rows = context.input(2);
  const Assignment assignment{keys.data<Key>(), keys.shape(), rows.data<float>(), rows.shape(),
                              context.input(3).scalar<bool>()};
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
  SearchRows(*table, queries.data<float>(), queries.size() / table->config().dim(), k, scores,
             context.output<Key>(1, shape));
}

const bool kLiveOpsRegistered[] = {
    StatefulOp<AssignOp>("MxRecAssign",
                         {"handle: int64", "keys: int64", "rows: float", "cache_on_host: bool"},
                         {"added: int64"}),
    StatefulOp<RemoveOp>("MxRecRemove", {"handle: int64", "keys: int64"}, {"removed: int64"}),
    StatefulOp<ExportOp>("MxRecExport", {"handle: int64"}, {"keys: int64", "rows: float"}),
    StatefulOp<TopKOp>("MxRecTopK", {"handle: int64", "queries: float", "k: int64"},
                       {"scores: float", "keys: int64"}),
};

}  // namespace
}  // namespace mxrec::tf
