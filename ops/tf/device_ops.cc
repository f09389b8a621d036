// The host's ops for a cache on a device. None takes the cache: stock ops gather and scatter for
// them. See engine/device/device_cache.h.
//
// Rows and records go as they are stored, so 16-bit weights are packed two to a float.
//
// What goes to the device can be padded. Padding names the spare row, which follows the cache's
// last.

#include <algorithm>
#include <numeric>

#include "engine/device/device_cache.h"
#include "engine/math/expand.h"
#include "tf/device_io.h"
#include "tf/kernel.h"

namespace mxrec::tf {
namespace {

// Makes `rows` safe to gather, and notes which of them were real.
void Mask(int32_t* rows, int64_t n, bool* is_real) {
  for (int64_t i = 0; i < n; ++i) {
    is_real[i] = rows[i] != kNoRow;
    rows[i] = std::max(rows[i], 0);
  }
}

size_t RecordsIn(const Tensor& records, size_t floats) {
  records.ExpectSize(records.size() / floats * floats, "a swap's records");
  return records.size() / floats;
}

void PlanSwap(Context& context) {
  constexpr int kFirst = 3;  // Of the lists, among the inputs and among the outputs.
  const int count = (context.inputs() - kFirst) / 3;
  const auto table = context.table(0);
  const TableConfig& config = table->config();
  const Tensor sizes = context.input(2);
  std::vector<int64_t> lengths;
  std::vector<DeviceFetch> groups = TakeGroups(context, config, kFirst - 1, &lengths);
  for (int i = 0; i < count; ++i) {
    groups[i].rows = FilledOutput<int32_t>(context, kFirst + i, lengths[i], kNoRow);
    groups[i].update_rows = FilledOutput<int32_t>(context, kFirst + count + i, lengths[i], kNoRow);
  }
  const DeviceCache::Swap swap =
      DeviceCache(*table).Plan(context.batch(0), groups, context.input(1).scalar<bool>());

  for (int i = 0; i < count; ++i) {
    Mask(groups[i].rows, lengths[i], context.output<bool>(kFirst + 2 * count + i, {lengths[i]}));
  }
  const bool padded = sizes.data<int64_t>()[0] != kUnpadded;
  const size_t most =
      std::min(config.cache_rows, std::accumulate(lengths.begin(), lengths.end(), int64_t{0}));
  const int32_t spare = SpareRow(config);
  *context.output<int64_t>(0, {}) = swap.ticket;
  OutputRows(context, 1, swap.victim_rows, padded ? most : swap.victim_rows.size(), spare);
  OutputRows(context, 2, swap.rows, padded ? most : swap.rows.size(), spare);
}

void Exchange(Context& context) {
  const auto table = context.table(0);
  const Tensor victims = context.input(2);
  const size_t floats = RecordFloats(table->config()), room = context.input(3).size();
  float* incoming =
      context.output<float>(0, {static_cast<int64_t>(room), static_cast<int64_t>(floats)});
  const size_t moves = DeviceCache(*table).Exchange(
      context.input(1).scalar<int64_t>(), AsBytes(victims.data<float>()),
      RecordsIn(victims, floats), AsBytes(incoming), room);
  std::fill(incoming + moves * floats, incoming + room * floats, kSpareValue);
}

void ConfirmSwap(Context& context) {
  DeviceCache(*context.table(0)).Confirm(context.input(1).scalar<int64_t>());
}

void SettleSwap(Context& context) { DeviceCache(*context.table(0), Access::kKeepsRows).Settle(); }

void ReadUncached(Context& context) {
  const auto table = context.table(0);
  const Tensor keys = context.input(1);
  const int64_t words = WordsOf(table->config(), {0});
  const int64_t length =
      PaddedLength(table->config(), keys.size(), context.input(2).scalar<int64_t>());
  float* values = context.output<float>(0, {length, words});
  std::fill(values + keys.size() * words, values + length * words, 0.0f);
  bool* found = FilledOutput(context, 1, length, false);
  int32_t* rows = FilledOutput<int32_t>(context, 2, length, kNoRow);
  DeviceCache(*table, Access::kKeepsRows)
      .Read(keys.data<Key>(), keys.size(), AsBytes(values), found, rows);
  Mask(rows, length, context.output<bool>(3, {length}));
}

// A device may not check its indices, so they are checked here. So are an optimizer's parameters.
void BeginUpdate(Context& context) {
  const auto table = context.table(0);
  const Tensor rows = context.input(1), parameters = context.input(4);
  const bool padded = context.input(2).scalar<bool>();
  const int32_t algorithm = context.input(3).scalar<int32_t>(), spare = SpareRow(table->config());
  if (algorithm >= 0) OptimizerSpec::From(algorithm, parameters.data<float>(), parameters.size());
  int32_t* leased = context.output<int32_t>(1, rows.shape());
  std::transform(rows.data<int32_t>(), rows.data<int32_t>() + rows.size(), leased,
                 [=](int32_t row) { return padded && row == kNoRow ? spare : row; });
  CheckIndices(leased, rows.size(), spare + padded, "A gradient's cache row");
  *context.output<int32_t>(
      0, {}, DeviceCache(*table, Access::kKeepsRows).BeginUpdate(context.batch(0))) = 0;
}

// For an update that has begun, with either kind of cache.
void NoiseOfRows(Context& context) {
  const auto table = context.table(0);
  const Tensor rows = context.input(1);
  DeviceCache(*table, Access::kKeepsRows)
      .Noise(rows.data<int32_t>(), rows.size(), context.output<int64_t>(0, rows.shape()));
}

// `records` is empty unless the table is mirrored.
void FinishUpdate(Context& context) {
  const auto table = context.table(0);
  const FieldIndices fields = FieldsIn(context.input(3), table->config());
  const Tensor rows = context.input(4), records = context.input(5);
  records.ExpectSize(rows.size() * WordsOf(table->config(), fields), "the updated records");
  DeviceCache(*table, Access::kKeepsRows)
      .FinishUpdate(context.input(2).scalar<bool>(), fields, rows.data<int32_t>(),
                    AsBytes(records.data<float>()), rows.size());
}

void RowsToCopy(Context& context) {
  const auto table = context.table(0);
  const int64_t begin = context.input(1).scalar<int32_t>(),
                end = context.input(2).scalar<int32_t>();
  if (begin < 0 || end < begin || end > table->config().cache_rows) {
    Fail(Code::kInvalidArgument, "The cache has no rows from ", begin, " to ", end, ".");
  }
  const auto used =
      static_cast<int64_t>(DeviceCache(*table, Access::kKeepsRows).RowsToCopy(begin, end));
  const int64_t length = context.input(3).scalar<bool>() ? end - begin : used;
  int32_t* rows = FilledOutput(context, 0, length, SpareRow(table->config()));
  std::iota(rows, rows + used, static_cast<int32_t>(begin));
}

void CopyToHost(Context& context) {
  const auto table = context.table(0);
  const Tensor rows = context.input(1), records = context.input(2);
  records.ExpectSize(rows.size() * RecordFloats(table->config()), "the cache's records");
  DeviceCache(*table, Access::kKeepsRows)
      .Copy(rows.data<int32_t>(), AsBytes(records.data<float>()), rows.size(),
            context.input(3).scalar<bool>());
}

const bool kDeviceOpsRegistered[] = {
    StatefulOp<PlanSwap>("MxRecPlanSwap",
                         {"handle: int64", "mirrored: bool", "sizes: int64", "keys: G * int64",
                          "counts: G * int32", "times: G * int64"},
                         {"ticket: int64", "victim_rows: int32", "incoming_rows: int32",
                          "rows: G * int32", "update_rows: G * int32", "found: G * bool"}),
    StatefulOp<Exchange>(
        "MxRecSwapRecords",
        {"handle: int64", "ticket: int64", "victims: float", "incoming_rows: int32"},
        {"incoming: float"}),
    StatefulOp<ConfirmSwap>("MxRecConfirmSwap", {"handle: int64", "ticket: int64"}, {}),
    StatefulOp<SettleSwap>("MxRecSettleSwap", {"handle: int64"}, {}),
    StatefulOp<ReadUncached>("MxRecReadUncached", {"handle: int64", "keys: int64", "size: int64"},
                             {"values: float", "found: bool", "rows: int32", "is_cached: bool"}),
    // `algorithm` is -1 for an optimizer that is not one of the engine's.
    StatefulOp<BeginUpdate>(
        "MxRecBeginUpdate",
        {"handle: int64", "rows: int32", "padded: bool", "algorithm: int32", "parameters: float"},
        {"lease: int32", "leased_rows: int32"}),
    StatefulOp<NoiseOfRows>("MxRecRowNoise", {"handle: int64", "rows: int32"}, {"noise: int64"}),
    StatefulOp<FinishUpdate>("MxRecFinishUpdate",
                             {"handle: int64", "lease: int32", "skipped: bool", "places: int32",
                              "rows: int32", "records: float"},
                             {}),
    StatefulOp<RowsToCopy>("MxRecRowsToCopy",
                           {"handle: int64", "begin: int32", "end: int32", "padded: bool"},
                           {"rows: int32"}),
    StatefulOp<CopyToHost>("MxRecCopyToHost",
                           {"handle: int64", "rows: int32", "records: float", "is_last: bool"}, {}),
};

}  // namespace
}  // namespace mxrec::tf
