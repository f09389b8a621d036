// The host's ops for a cache on an Ascend card. See engine/device/mirrored_cache.h.
//
// The cache ends in a spare row. Padding names it, and so does whatever the card must leave alone.

#include <algorithm>

#include "engine/device/mirrored_cache.h"
#include "engine/math/expand.h"
#include "tf/device_io.h"
#include "tf/kernel.h"

namespace mxrec::tf {
namespace {

// `records`, and then `fill`.
void OutputRecords(Context& context, int index, const std::vector<std::byte>& records,
                   int64_t length, int64_t floats, float fill) {
  float* out = context.output<float>(index, {length, floats});
  std::fill(AsFloats(std::copy(records.begin(), records.end(), AsBytes(out))),
            out + length * floats, fill);
}

// A key's row is in the cache at `rows` if its index is negative, and else in `stored` at that
// index. The last of `stored` is zeros.
void MirrorFetch(Context& context) {
  const auto table = context.table(0);
  const TableConfig& config = table->config();
  std::vector<int64_t> lengths;
  std::vector<DeviceFetch> groups = TakeGroups(context, config, 1, &lengths);
  const auto count = static_cast<int>(groups.size());
  const bool padded = context.input(1).data<int64_t>()[0] != kUnpadded;
  // The card holds its inputs until it has gathered, so `rows` tell when it has.
  const auto reading = std::make_shared<std::shared_ptr<void>>();
  for (int i = 0; i < count; ++i) {
    groups[i].rows = context.output<int32_t>(i, {lengths[i]}, reading);
    std::fill_n(groups[i].rows, lengths[i], kNoRow);
    groups[i].update_rows = FilledOutput<int32_t>(context, count + i, lengths[i], kNoRow);
  }
  const auto lookups = MirroredCache(*table).Fetch(context.batch(0), groups, reading.get());

  for (int i = 0; i < count; ++i) {
    const std::vector<int32_t>& outdated = lookups[i].outdated;
    const auto zeros = static_cast<int32_t>(padded ? lengths[i] : outdated.size());
    bool* found = context.output<bool>(2 * count + i, {lengths[i]});
    int32_t* indices = context.output<int32_t>(3 * count + i, {lengths[i]});
    for (int64_t k = 0; k < lengths[i]; ++k) {
      found[k] = groups[i].rows[k] != kNoRow;
      indices[k] = found[k] ? -1 : zeros;
      if (!found[k]) groups[i].rows[k] = SpareRow(config);
    }
    for (size_t k = 0; k < outdated.size(); ++k) indices[outdated[k]] = static_cast<int32_t>(k);
    OutputRecords(context, 4 * count + i, lookups[i].weights, zeros + 1, WordsOf(config, {0}), 0);
  }
}

void MirrorGather(Context& context) {
  const auto table = context.table(0);
  const TableConfig& config = table->config();
  const auto field = context.input(1).scalar<int32_t>();
  const Tensor rows = context.input(2);
  CheckIndices(&field, 1, config.layout.size(), "A field's index");
  CheckIndices(rows.data<int32_t>(), rows.size(), SpareRow(config) + 1, "A gathered cache row");
  const int64_t words = WordsOf(config, {field});
  float* values = context.output<float>(0, {static_cast<int64_t>(rows.size()), words});
  std::fill_n(values, rows.size() * words, kSpareValue);
  MirroredCache(*table).Gather(context.batch(0), field, rows.data<int32_t>(), rows.size(),
                               AsBytes(values));
}

// The host may have to make the update itself.
void CheckFields(const OptimizerSpec& optimizer, const FieldIndices& fields,
                 const TableConfig& config) {
  for (size_t i = 0; i < fields.size(); ++i) {
    const Field& field = config.layout[fields[i]];
    const size_t width = optimizer.IsRowWise(i) ? 1 : config.dim();
    if ((fields[i] == 0) == (i == 0) && field.width == width) continue;
    Fail(Code::kInvalidArgument, "'", field.name, "' of table '", config.name,
         "' does not fit as field ", i,
         " of its optimizer, which takes the weights and then its slots.");
  }
}

void MirrorBegin(Context& context) {
  const auto table = context.table(0);
  const TableConfig& config = table->config();
  const Tensor fields = context.input(1), rows = context.input(2), settings = context.input(3);
  settings.ExpectSize(3, "an update's settings");
  const int32_t algorithm = settings.data<int32_t>()[0], spare = SpareRow(config);
  const bool padded = settings.data<int32_t>()[2] != 0;

  MirroredCache::Update update;
  update.rows = rows.copy<int32_t>();
  if (padded) std::replace(update.rows.begin(), update.rows.end(), kNoRow, spare);
  // A card may not check its indices.
  CheckIndices(update.rows.data(), rows.size(), spare + padded, "A gradient's cache row");
  update.fields = FieldsIn(fields, config);
  const int64_t words = WordsOf(config, update.fields);
  if (algorithm >= 0) {
    const Tensor parameters = context.input(4);
    const auto gradients = std::make_shared<Tensor>(context.input(5));
    update.optimizer = OptimizerSpec::From(algorithm, parameters.data<float>(), parameters.size());
    update.optimizer->skip_non_finite = settings.data<int32_t>()[1] != 0;
    fields.ExpectSize(1 + update.optimizer->slots(), "an optimizer's fields");
    CheckFields(*update.optimizer, update.fields, config);
    gradients->ExpectSize(rows.size() * config.dim(), "a table's gradient");
    update.gradients = {gradients, gradients->data<float>()};
  }
  int32_t* leased = context.output<int32_t>(1, rows.shape());
  std::copy(update.rows.begin(), update.rows.end(), leased);

  MirroredCache::Begun begun = MirroredCache(*table).Begin(context.batch(0), std::move(update));
  *context.output<int64_t>(0, {}, std::move(begun.lease)) = begun.ticket;
  if (begun.is_done) std::fill_n(leased, rows.size(), spare);
  // One more, so that the card never scatters nothing.
  const int64_t length = 1 + (padded ? rows.size() : begun.outdated_rows.size());
  OutputRows(context, 2, begun.outdated_rows, length, spare);
  OutputRecords(context, 3, begun.records, length, words, kSpareValue);
}

void MirrorFinish(Context& context) {
  const auto table = context.table(0);
  const Tensor records = context.input(3);
  MirroredCache(*table).Finish(context.input(1).scalar<int64_t>(), context.input(2).scalar<bool>(),
                               AsBytes(records.data<float>()), records.size() * sizeof(float));
}

const bool kMirrorOpsRegistered[] = {
    StatefulOp<MirrorFetch>("MxRecMirrorFetch",
                            {"handle: int64", "sizes: int64", "keys: G * int64",
                             "counts: G * int32", "times: G * int64"},
                            {"rows: G * int32", "update_rows: G * int32", "found: G * bool",
                             "places: G * int32", "stored: G * float"}),
    StatefulOp<MirrorGather>("MxRecMirrorGather", {"handle: int64", "place: int32", "rows: int32"},
                             {"values: float"}),
    // `settings` is the algorithm, or -1 for an optimizer that is not one of the engine's,
    // whether to skip what is not finite, and whether shapes are static.
    StatefulOp<MirrorBegin>(
        "MxRecMirrorBegin",
        {"handle: int64", "places: int32", "rows: int32", "settings: int32", "parameters: float",
         "gradients: float"},
        {"lease: int64", "leased_rows: int32", "outdated_rows: int32", "records: float"}),
    StatefulOp<MirrorFinish>("MxRecMirrorFinish",
                             {"handle: int64", "lease: int64", "skipped: bool", "records: float"},
                             {}),
};

}  // namespace
}  // namespace mxrec::tf
