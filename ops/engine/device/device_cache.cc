#include "engine/device/device_cache.h"

#include <algorithm>
#include <numeric>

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

Planes HostPlanes(const TableOptions& options) {
  const size_t floats = options.cache_rows * options.dim;
  const auto pages = std::make_shared<Pages>(options.planes() * floats * sizeof(float));
  Planes copy{{}, pages};
  for (size_t p = 0; p < options.planes(); ++p)
    copy.data.push_back(pages->as<float>() + p * floats);
  return copy;
}

struct DeviceCache::State {
  size_t rows_ever_used = 0;
  bool mirrored = false;
  Planes copy;  // The mirror, or else what a save asked for.
};

DeviceCache::DeviceCache(Table& table)
    : options_(table.options()),
      locked_(table),
      state_(locked_.attached<State>()),
      swap_(locked_.batches().back().swap) {}

void DeviceCache::Settle() {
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
  RowStore& store = locked_.store();
  Settle();
  for (const DeviceFetch& group : groups) locked_.EnterBatch(batch, group.keys, group.n);
  if (mirrored && !state_.mirrored) {
    if (state_.copy.data.empty()) state_.copy = HostPlanes(options_);
    store.Bind(state_.copy);
    state_.mirrored = true;
  }
  DropStaleCopy();
  swap_.plan = PlanGroups(locked_, groups);
  swap_.ticket = NewTicket();
  swap_.is_exchanged = false;

  Swap swap{swap_.ticket, {}, {}};
  for (const SwapPlan::Move& move : swap_.plan.moves) {
    swap.rows.push_back(move.row);
    if (move.victim != kNoKey) swap.victim_rows.push_back(move.row);
    state_.rows_ever_used = std::max<size_t>(state_.rows_ever_used, move.row + 1);
  }
  return swap;
}

void DeviceCache::CheckTicket(Ticket ticket, bool exchanged) const {
  if (ticket != kNoTicket && ticket == swap_.ticket && exchanged == swap_.is_exchanged) return;
  Fail(Code::kFailedPrecondition, "Table '", options_.name,
       "' refused a step, because the table changed during its swap. Run one training step at a "
       "time, and initialize or restore only between steps.");
}

void DeviceCache::Exchange(Ticket ticket, const float* victims, size_t victim_room, float* incoming,
                           size_t incoming_room) {
  StageTimer timer(Stage::kSwap);
  CheckTicket(ticket, false);
  const std::vector<SwapPlan::Move>& moves = swap_.plan.moves;
  const size_t floats = options_.record_floats();
  const size_t victim_count = std::count_if(
      moves.begin(), moves.end(), [](const SwapPlan::Move& move) { return move.victim != kNoKey; });
  if (victim_count > victim_room || moves.size() > incoming_room) {
    Fail(Code::kInvalidArgument, "A swap of table '", options_.name, "' moves ", victim_count,
         " records out and ", moves.size(), " in, and has room for ", victim_room, " and ",
         incoming_room, ".");
  }
  swap_.incoming.resize(moves.size() * floats);
  std::vector<int32_t> rows(moves.size());
  for (size_t i = 0; i < moves.size(); ++i) {
    rows[i] = moves[i].row;
    if (moves[i].victim == kNoKey) continue;
    CopyRow(&swap_.incoming[i * floats], victims, floats);
    victims += floats;
  }
  const std::vector<int32_t> places = AllPlaces();
  swap_.ticket = kNoTicket;  // A throw cancels the plan.
  locked_.store().SwapPacked(swap_.plan, swap_.incoming.data());
  swap_.ticket = ticket;
  swap_.is_exchanged = true;

  if (state_.mirrored) Store(places, rows.data(), swap_.incoming.data(), rows.size());
  float* spare = std::copy(swap_.incoming.begin(), swap_.incoming.end(), incoming);
  std::fill(spare, incoming + incoming_room * floats, 0.0f);
}

void DeviceCache::Confirm(Ticket ticket) {
  CheckTicket(ticket, true);
  swap_.ticket = kNoTicket;
}

void DeviceCache::Read(const Key* keys, size_t n, float* values, bool* found,
                       int32_t* cached_rows) {
  StageTimer timer(Stage::kRead);
  Settle();
  if (RowStore* store = locked_.store_if_writable()) {
    return store->ReadUncached(keys, n, values, found, cached_rows);
  }
  locked_.rows().Read(keys, n, values, found);
  std::fill_n(cached_rows, n, kNoRow);
}

std::shared_ptr<void> DeviceCache::BeginUpdate(BatchId batch) {
  locked_.BeforeUpdate(batch);
  DropStaleCopy();
  return locked_.batches().Lease();
}

void DeviceCache::FinishUpdate(bool skipped, const std::vector<int32_t>& places,
                               const int32_t* rows, const float* records, size_t n) {
  StageTimer timer(Stage::kUpdate);
  locked_.store().counters().skipped_updates += skipped;
  DropStaleCopy();
  if (state_.mirrored) Store(places, rows, records, n);
}

size_t DeviceCache::RowsToCopy(size_t begin, size_t end) {
  locked_.rows();  // Throws if the table is not initialized.
  Settle();
  if (begin == 0 && state_.copy.data.empty()) state_.copy = HostPlanes(options_);
  return std::clamp(state_.rows_ever_used, begin, std::max(begin, end)) - begin;
}

void DeviceCache::Copy(const int32_t* rows, const float* records, size_t n, bool is_last) {
  if (state_.copy.data.empty()) {
    Fail(Code::kFailedPrecondition, "Table '", options_.name,
         "' changed while its cache was copied from the device. Save between training steps.");
  }
  Store(AllPlaces(), rows, records, n);
  RowStore* store = locked_.store_if_writable();
  if (is_last && store != nullptr) store->Bind(state_.copy);
}

std::vector<int32_t> DeviceCache::AllPlaces() const {
  std::vector<int32_t> places(options_.planes());
  std::iota(places.begin(), places.end(), 0);
  return places;
}

void DeviceCache::Store(const std::vector<int32_t>& places, const int32_t* rows,
                        const float* records, size_t n) {
  const size_t dim = options_.dim;
  for (size_t p = 0; p < places.size(); ++p) {
    float* plane = state_.copy.data.at(places[p]);
    for (size_t i = 0; i < n; ++i) {
      if (rows[i] < 0 || static_cast<size_t>(rows[i]) >= state_.rows_ever_used) continue;
      CopyRow(plane + rows[i] * dim, records + (i * places.size() + p) * dim, dim);
    }
  }
}

// Reading the cached rows with no copy is an error, where reading an old copy would be wrong.
void DeviceCache::DropStaleCopy() {
  if (state_.mirrored || state_.copy.data.empty()) return;
  state_.copy = {};
  locked_.store().Bind({});
}

}  // namespace mxrec
