#include "engine/device/device_cache.h"

#include <algorithm>
#include <numeric>
#include <utility>

#include "engine/base/error.h"
#include "engine/base/pages.h"
#include "engine/base/stages.h"
#include "engine/math/dedup.h"
#include "engine/math/vector.h"

namespace mxrec {
namespace {

// The keys of several groups, each once.
class Union {
 public:
  explicit Union(const std::vector<DeviceFetch>& groups) : groups_(groups) {
    size_t total = 0;
    for (const DeviceFetch& group : groups) total += group.n;
    dedup_.Begin(total);
    for (const DeviceFetch& group : groups) dedup_.Add(group.keys, group.n, group.rows);
    rows_.resize(dedup_.size());
  }

  SwapPlan Plan(RowStore& store) {
    SwapPlan plan = store.Plan(dedup_.keys(), dedup_.size(), rows_.data());
    for (const DeviceFetch& group : groups_) {
      for (size_t i = 0; i < group.n; ++i) group.rows[i] = rows_[group.rows[i]];
    }
    return plan;
  }

 private:
  const std::vector<DeviceFetch>& groups_;
  Dedup dedup_;
  std::vector<int32_t> rows_;
};

}  // namespace

SwapPlan PlanGroups(Table::Locked& locked, const std::vector<DeviceFetch>& groups) {
  RowStore& store = locked.store();
  for (const DeviceFetch& group : groups) {
    store.Observe(group.keys, group.occurrences, group.n, group.time);
  }
  SwapPlan plan = groups.size() == 1 ? store.Plan(groups[0].keys, groups[0].n, groups[0].rows)
                                     : Union(groups).Plan(store);
  for (const DeviceFetch& group : groups) {
    std::copy_n(group.rows, group.n, group.update_rows);
    locked.MaskPadding(group.keys, group.n, group.update_rows);
  }
  return plan;
}

void FillNoise(RowStore& store, const int32_t* rows, size_t n, int64_t* noise) {
  const TableConfig& config = store.config();
  if (config.layout.weights().dtype == DType::kFloat32) {
    Fail(Code::kInvalidArgument, "Table '", config.name, "' has float32 rows, and rounds none.");
  }
  const Rounding rounding = store.rounding();
  std::transform(rows, rows + n, noise, [&](int32_t row) {
    return row >= 0 && row < config.cache_rows ? rounding.NoiseOfRow(row) : 0;
  });
}

HostCache::HostCache(const TableConfig& config) : layout_(config.layout) {
  const auto pages = std::make_shared<Pages>(config.cache_rows * layout_.record_bytes());
  buffers_.owner = pages;
  for (size_t f = 0; f < layout_.size(); ++f) {
    buffers_.fields.push_back(pages->as<std::byte>() + config.cache_rows * layout_[f].offset);
  }
}

void HostCache::Store(const FieldIndices& fields, int32_t row, const std::byte* packed) {
  for (int32_t field : fields) {
    CopyRow(At(field, row), packed, layout_[field].bytes());
    packed += layout_[field].bytes();
  }
}

void HostCache::AppendTo(std::vector<std::byte>* packed, const FieldIndices& fields,
                         int32_t row) const {
  for (int32_t field : fields) packed->insert(packed->end(), At(field, row), At(field, row + 1));
}

struct DeviceState {
  size_t rows_ever_used = 0;
  bool mirrored = false;
  bool is_rounding = false;       // An update has its noise, and is not counted yet.
  std::optional<HostCache> copy;  // The mirror, or else what a save asked for.
};

DeviceCache::DeviceCache(Table& table, Access access)
    : config_(table.config()),
      own_lock_(std::in_place, table, access),
      locked_(*own_lock_),
      state_(MadeIfNull(locked_.layers().device)),
      swap_(locked_.batches().back().swap) {}

DeviceCache::DeviceCache(Table::Locked& locked)
    : config_(locked.config()),
      locked_(locked),
      state_(MadeIfNull(locked_.layers().device)),
      swap_(locked_.batches().back().swap) {}

void DeviceCache::Settle() {
  if (locked_.lookahead() != nullptr) locked_.lookahead()->SettleSwap(locked_);
  if (swap_.ticket == kNoTicket) return;
  if (swap_.is_exchanged) {
    locked_.store().TakeBack(swap_.plan, swap_.incoming.data());
  } else {
    locked_.store().Cancel(swap_.plan);
  }
  swap_.ticket = kNoTicket;
}

DeviceCache::Swap DeviceCache::Plan(BatchId batch, const std::vector<DeviceFetch>& groups,
                                    bool mirrored) {
  StageTimer timer(Stage::kAcquire);
  locked_.store();  // Throws if the table cannot be trained.
  Settle();
  for (const DeviceFetch& group : groups) locked_.EnterBatch(batch, group.keys, group.n);
  swap_.plan = PlanGroups(locked_, groups);
  swap_.ticket = NewTicket();
  swap_.is_exchanged = false;
  Expect(swap_.plan, mirrored);

  Swap swap{swap_.ticket, {}, {}};
  for (const SwapPlan::Move& move : swap_.plan.moves) {
    swap.rows.push_back(move.row);
    if (move.victim != kNoKey) swap.victim_rows.push_back(move.row);
  }
  return swap;
}

bool DeviceCache::Expect(const SwapPlan& plan, bool mirrored) {
  if (mirrored && !state_.mirrored) {
    if (!state_.copy) state_.copy.emplace(config_);
    locked_.store().Bind(state_.copy->buffers());
    state_.mirrored = true;
  }
  DropStaleCopy();
  for (const SwapPlan::Move& move : plan.moves) {
    state_.rows_ever_used = std::max<size_t>(state_.rows_ever_used, move.row + 1);
  }
  return state_.mirrored;
}

void DeviceCache::CheckTicket(Ticket ticket, bool exchanged) const {
  if (ticket != kNoTicket && ticket == swap_.ticket && exchanged == swap_.is_exchanged) return;
  Fail(Code::kFailedPrecondition, "Table '", config_.name,
       "' refused a step, because the table changed during its swap. Run one training step at a "
       "time, and initialize or restore only between steps.");
}

size_t DeviceCache::Exchange(Ticket ticket, const std::byte* victims, size_t victim_room,
                             std::byte* incoming, size_t incoming_room) {
  StageTimer timer(Stage::kSwap);
  CheckTicket(ticket, false);
  const std::vector<SwapPlan::Move>& moves = swap_.plan.moves;
  const size_t bytes = config_.layout.record_bytes();
  const size_t victim_count = std::count_if(
      moves.begin(), moves.end(), [](const SwapPlan::Move& move) { return move.victim != kNoKey; });
  if (victim_count > victim_room || moves.size() > incoming_room) {
    Fail(Code::kInvalidArgument, "A swap of table '", config_.name, "' moves ", victim_count,
         " records out and ", moves.size(), " in, and has room for ", victim_room, " and ",
         incoming_room, ".");
  }
  swap_.incoming.resize(moves.size() * bytes);
  std::vector<int32_t> rows(moves.size());
  for (size_t i = 0; i < moves.size(); ++i) {
    rows[i] = moves[i].row;
    if (moves[i].victim == kNoKey) continue;
    CopyRow(&swap_.incoming[i * bytes], victims, bytes);
    victims += bytes;
  }
  const FieldIndices fields = AllFields();
  swap_.ticket = kNoTicket;  // A throw cancels the plan.
  locked_.store().SwapPacked(swap_.plan, swap_.incoming.data());
  swap_.ticket = ticket;
  swap_.is_exchanged = true;

  if (state_.mirrored) Store(fields, rows.data(), swap_.incoming.data(), rows.size());
  std::copy(swap_.incoming.begin(), swap_.incoming.end(), incoming);
  return moves.size();
}

void DeviceCache::Confirm(Ticket ticket) {
  CheckTicket(ticket, true);
  swap_.ticket = kNoTicket;
}

void DeviceCache::Read(const Key* keys, size_t n, std::byte* weights, bool* found,
                       int32_t* cached_rows) {
  StageTimer timer(Stage::kRead);
  Settle();
  if (RowStore* store = locked_.store_if_writable()) {
    store->ReadUncached(keys, n, weights, found, cached_rows);
  } else {
    locked_.rows().Read(keys, n, weights, found);
    std::fill_n(cached_rows, n, kNoRow);
  }
  locked_.FillNotFound(keys, n, weights, found);
}

std::shared_ptr<void> DeviceCache::BeginUpdate(BatchId batch) {
  locked_.BeforeUpdate(batch);
  DropStaleCopy();
  return locked_.batches().Lease();
}

void DeviceCache::Noise(const int32_t* rows, size_t n, int64_t* noise) {
  StageTimer timer(Stage::kUpdate);
  FillNoise(locked_.store(), rows, n, noise);
  state_.is_rounding = true;
}

void DeviceCache::FinishUpdate(bool skipped, const FieldIndices& fields, const int32_t* rows,
                               const std::byte* records, size_t n) {
  StageTimer timer(Stage::kUpdate);
  locked_.store().counters().skipped_updates += skipped;
  if (std::exchange(state_.is_rounding, false) && !skipped) locked_.store().NextRounding();
  DropStaleCopy();
  if (state_.mirrored) Store(fields, rows, records, n);
}

size_t DeviceCache::RowsToCopy(size_t begin, size_t end) {
  locked_.rows();  // Throws if the table is not initialized.
  Settle();
  if (begin == 0 && !state_.copy) state_.copy.emplace(config_);
  return std::clamp(state_.rows_ever_used, begin, std::max(begin, end)) - begin;
}

void DeviceCache::Copy(const int32_t* rows, const std::byte* records, size_t n, bool is_last) {
  if (!state_.copy) {
    Fail(Code::kFailedPrecondition, "Table '", config_.name,
         "' changed while its cache was copied from the device. Save between training steps.");
  }
  Store(AllFields(), rows, records, n);
  RowStore* store = locked_.store_if_writable();
  if (is_last && store != nullptr) store->Bind(state_.copy->buffers());
}

FieldIndices DeviceCache::AllFields() const {
  FieldIndices fields(config_.layout.size());
  std::iota(fields.begin(), fields.end(), 0);
  return fields;
}

void DeviceCache::Store(const FieldIndices& fields, const int32_t* rows, const std::byte* records,
                        size_t n) {
  const size_t bytes = config_.layout.BytesOf(fields);
  for (size_t i = 0; i < n; ++i) {
    if (rows[i] < 0 || static_cast<size_t>(rows[i]) >= state_.rows_ever_used) continue;
    state_.copy->Store(fields, rows[i], records + i * bytes);
  }
}

// Reading the cached rows with no copy is an error, where reading an old copy would be wrong.
void DeviceCache::DropStaleCopy() {
  if (state_.mirrored || !state_.copy) return;
  state_.copy.reset();
  locked_.store().Bind({});
}

}  // namespace mxrec
