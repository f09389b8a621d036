// The ops of a step on several ranks, other than its exchanges.

#include "engine/base/stages.h"
#include "engine/math/expand.h"
#include "engine/ranks/owners.h"
#include "engine/ranks/sentinels.h"
#include "tf/kernel.h"

namespace mxrec::tf {
namespace {

// `settings` is the number of ranks, and the length to pad each one's keys to, or 0.
void GroupByOwner(Context& context) {
  StageTimer timer(Stage::kPrepare);
  const Tensor settings = context.input(0), keys = context.input(1), counts = context.input(2);
  settings.ExpectSize(2, "the settings for grouping keys");
  const int32_t ranks = settings.data<int32_t>()[0], pad_to = settings.data<int32_t>()[1];
  if (ranks < 1 || pad_to < 0) Fail(Code::kInvalidArgument, "Keys need at least one owner.");
  const OwnerOrder order(keys.data<Key>(), keys.size(), ranks, pad_to);
  const auto size = static_cast<int64_t>(order.size);
  order.Arrange(keys.data<Key>(), kNoKey, context.output<Key>(0, {size}));
  if (counts.size() == keys.size()) {
    order.Arrange(counts.data<int32_t>(), 0, context.output<int32_t>(1, {size}));
  } else {
    counts.ExpectSize(0, "the keys' counts");
    context.forward(1, counts);
  }
  std::copy_n(order.sizes.data(), ranks, context.output<int32_t>(2, {ranks}));
  for (int lookup = 3; lookup < context.inputs(); ++lookup) {
    const Tensor inverse = context.input(lookup);
    const int32_t* before = inverse.data<int32_t>();
    const size_t n = inverse.size();
    CheckIndices(before, n, keys.size(), "A key's inverse index");
    int32_t* after = context.output<int32_t>(lookup, inverse.shape());
    const int32_t* const new_indices = order.new_indices.data();
#pragma GCC unroll 8
    for (size_t i = 0; i < n; ++i) after[i] = new_indices[before[i]];
  }
}

void NewSentinel(Context& context) {
  const auto sentinel = IssueSentinel(context.step(), context.input(0).scalar<int64_t>());
  int64_t* out = context.output<int64_t>(0, {2}, std::const_pointer_cast<Sentinel>(sentinel));
  out[0] = sentinel->serial;
  out[1] = sentinel->run;
}

// Shows the engine a cache that other ranks will use before this one has fetched anything.
void Bind(Context& context) {
  const auto table = context.table(0);
  int next = 1;
  CacheBuffers buffers = context.cache_buffers(table->config(), &next);
  Table::Locked(*table).BindVariables(std::move(buffers));
  context.forward(0, context.input(0));
}

const bool kRankOpsRegistered[] = {
    PureOp<GroupByOwner>(
        "MxRecGroupByOwner",
        {"settings: int32", "keys: int64", "counts: int32", "positions: N * int32"},
        {"grouped_keys: int64", "grouped_counts: int32", "sizes: int32",
         "grouped_positions: N * int32"}),
    StatefulOp<NewSentinel>("MxRecToken", {"watcher: int64"}, {"token: int64"}),
    StatefulOp<Bind>("MxRecBind", {"handle: int64", "planes: P * float"}, {"bound_handle: int64"}),
};

}  // namespace
}  // namespace mxrec::tf
