#include "engine/device/mirrored_cache.h"

#include <algorithm>
#include <unordered_set>

#include "engine/base/error.h"
#include "engine/base/stages.h"
#include "engine/math/magnitude.h"
#include "engine/math/vector.h"

namespace mxrec {
namespace {

// Those that are left. The others are forgotten.
template <typename T>
std::vector<std::shared_ptr<T>> Alive(std::vector<std::weak_ptr<T>>& watched) {
  std::vector<std::shared_ptr<T>> alive;
  for (const std::weak_ptr<T>& each : watched) {
    if (std::shared_ptr<T> held = each.lock()) alive.push_back(std::move(held));
  }
  watched.assign(alive.begin(), alive.end());
  return alive;
}

}  // namespace

struct MirroredCache::Running {
  Ticket ticket;
  BatchId batch;
  Update update;
  std::shared_ptr<void> lease;
  bool is_on_device = false;  // The device may be writing its rows.
  bool is_done = false;       // The mirror has its result.
};

struct MirrorState {
  explicit MirrorState(const TableConfig& config)
      : mirror(config), is_current(config.cache_rows * config.layout.size()) {}

  HostCache mirror;
  std::vector<bool> is_current;  // For each row and field: the device has what the mirror has.
  std::vector<std::weak_ptr<BatchId>> readers;
  std::vector<std::weak_ptr<MirroredCache::Running>> updates;
};

namespace {

MirrorState& BoundMirror(Table::Locked& locked) {
  RowStore& store = locked.store();
  MirrorState& state = MadeIfNull(locked.layers().mirror, locked.config());
  if (store.buffers().owner != state.mirror.buffers().owner) store.Bind(state.mirror.buffers());
  return state;
}

// A card has no branches, so it also updates, with no rows, while gradients accumulate.
Rounding CountUpdate(Table::Locked& locked) {
  RowStore& store = locked.store();
  const bool is_in_round = locked.batches().back().accumulated.batches() > 0;
  return is_in_round ? store.rounding() : store.NextRounding();
}

}  // namespace

Mirror::Mirror(Table::Locked& locked)
    : fields_(locked.config().layout.size()), state_(BoundMirror(locked)) {}

HostCache& Mirror::records() { return state_.mirror; }

bool Mirror::IsCurrent(int32_t row) const {
  for (size_t f = 0; f < fields_; ++f) {
    if (!state_.is_current[row * fields_ + f]) return false;
  }
  return true;
}

void Mirror::SetCurrent(int32_t row, bool is_current) {
  for (size_t f = 0; f < fields_; ++f) state_.is_current[row * fields_ + f] = is_current;
}

MirroredCache::MirroredCache(Table& table)
    : config_(table.config()), locked_(table), state_(BoundMirror(locked_)) {}

std::vector<MirroredCache::Lookup> MirroredCache::Fetch(BatchId batch,
                                                        const std::vector<DeviceFetch>& groups,
                                                        std::shared_ptr<void>* reading) {
  RowStore& store = locked_.store();
  SwapPlan plan;
  {
    StageTimer timer(Stage::kAcquire);
    for (const DeviceFetch& group : groups) locked_.EnterBatch(batch, group.keys, group.n);
    plan = PlanGroups(locked_, groups);
  }
  {
    StageTimer timer(Stage::kSwap);
    store.Swap(plan);
    for (const SwapPlan::Move& move : plan.moves) {
      std::fill_n(state_.is_current.begin() + Bit(0, move.row), config_.layout.size(), false);
    }
  }
  StageTimer timer(Stage::kGather);
  const FieldIndices weights = {0};
  std::vector<Lookup> lookups;
  for (const DeviceFetch& group : groups) {
    Lookup& lookup = lookups.emplace_back();
    for (size_t i = 0; i < group.n; ++i) {
      const int32_t row = group.rows[i];
      if (row == kNoRow || state_.is_current[Bit(0, row)]) continue;
      lookup.outdated.push_back(static_cast<int32_t>(i));
      state_.mirror.AppendTo(&lookup.weights, weights, row);
    }
  }
  const auto reader = std::make_shared<BatchId>(batch);
  Alive(state_.readers);
  state_.readers.push_back(reader);
  *reading = reader;
  return lookups;
}

void MirroredCache::Gather(BatchId batch, int32_t field, const int32_t* rows, size_t n,
                           std::byte* out) {
  StageTimer timer(Stage::kGather);
  locked_.batches().CheckCurrent(batch);
  const size_t bytes = config_.layout[field].bytes();
  for (size_t i = 0; i < n; ++i) {
    if (IsCached(rows[i])) CopyRow(out + i * bytes, state_.mirror.At(field, rows[i]), bytes);
  }
}

MirroredCache::Begun MirroredCache::Begin(BatchId batch, Update update) {
  StageTimer timer(Stage::kUpdate);
  locked_.BeforeUpdate(batch);
  // An earlier batch's rows may have gone to other keys, and it must still find its own there.
  const auto readers = Alive(state_.readers);
  const bool is_read = std::any_of(readers.begin(), readers.end(),
                                   [=](const auto& reader) { return *reader != batch; });
  std::vector<std::shared_ptr<Running>> rivals;
  for (const std::shared_ptr<Running>& other : Alive(state_.updates)) {
    if (other->is_on_device && Overlap(other->update, update)) rivals.push_back(other);
  }
  const bool is_contested = is_read || !rivals.empty();
  const auto lacks_spec = [](const auto& rival) { return !rival->update.optimizer; };
  if (is_contested &&
      (!update.optimizer || std::any_of(rivals.begin(), rivals.end(), lacks_spec))) {
    Fail(Code::kFailedPrecondition, "Table '", config_.name,
         "' refused an update, because another update or another step's training lookup is using "
         "its rows on the card. Run one training step at a time, and order two updates in one run "
         "with tf.control_dependencies. The optimizers of mx_rec.optimizers need no order.");
  }

  const auto running = std::make_shared<Running>(
      Running{NewTicket(), batch, std::move(update), locked_.batches().Lease()});
  state_.updates.push_back(running);
  Begun begun{running->ticket, running, is_contested, {}, {}};
  if (is_contested) {
    for (const std::shared_ptr<Running>& rival : rivals) ApplyOnHost(*rival);
    ApplyOnHost(*running);
    return begun;
  }
  const FieldIndices& fields = running->update.fields;
  for (int32_t row : running->update.rows) {
    const auto is_current = [&](int32_t field) { return state_.is_current[Bit(field, row)]; };
    if (!IsCached(row) || std::all_of(fields.begin(), fields.end(), is_current)) continue;
    begun.outdated_rows.push_back(row);
    state_.mirror.AppendTo(&begun.records, fields, row);
  }
  SetCurrent(running->update, false);
  running->is_on_device = true;
  return begun;
}

void MirroredCache::Finish(Ticket ticket, bool skipped, const std::byte* records, size_t bytes) {
  StageTimer timer(Stage::kUpdate);
  const auto updates = Alive(state_.updates);
  const auto found = std::find_if(updates.begin(), updates.end(),
                                  [=](const auto& each) { return each->ticket == ticket; });
  if (found == updates.end()) {
    Fail(Code::kFailedPrecondition, "Table '", config_.name,
         "' changed during an update. Initialize or restore only between steps.");
  }
  Running& running = **found;
  const Update& update = running.update;
  const size_t row_bytes = config_.layout.BytesOf(update.fields);
  if (bytes != update.rows.size() * row_bytes) {
    Fail(Code::kInvalidArgument, "An update of ", update.rows.size(), " rows of table '",
         config_.name, "' gave ", bytes, " bytes.");
  }
  locked_.BeforeUpdate(running.batch);  // A save may have come since Begin.
  locked_.store().counters().skipped_updates += skipped;
  running.is_on_device = false;
  if (std::exchange(running.is_done, true)) return;
  if (!skipped) CountUpdate(locked_);
  for (int32_t row : update.rows) {
    if (IsCached(row)) state_.mirror.Store(update.fields, row, records);
    records += row_bytes;
  }
  SetCurrent(update, true);
}

void MirroredCache::SetCurrent(const Update& update, bool is_current) {
  for (int32_t row : update.rows) {
    if (!IsCached(row)) continue;
    for (int32_t field : update.fields) state_.is_current[Bit(field, row)] = is_current;
  }
}

bool MirroredCache::Overlap(const Update& first, const Update& second) const {
  const std::unordered_set<int32_t> rows(first.rows.begin(), first.rows.end());
  return std::any_of(second.rows.begin(), second.rows.end(),
                     [&](int32_t row) { return IsCached(row) && rows.count(row) != 0; });
}

void MirroredCache::ApplyOnHost(Running& running) {
  if (std::exchange(running.is_done, true)) return;
  const Update& update = running.update;
  const float* gradients = update.gradients.get();
  const size_t dim = config_.dim();
  if (update.optimizer->skip_non_finite && !AllFinite(gradients, update.rows.size() * dim)) return;
  const Rounding rounding = CountUpdate(locked_);
  std::vector<std::byte*> buffers;
  for (int32_t field : update.fields) buffers.push_back(state_.mirror.At(field, 0));
  for (size_t i = 0; i < update.rows.size(); ++i) {
    if (!IsCached(update.rows[i])) continue;
    ApplyUpdate(*update.optimizer, buffers, dim, rounding, &update.rows[i], gradients + i * dim, 1);
  }
  SetCurrent(update, false);
}

}  // namespace mxrec
