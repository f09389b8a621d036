#include "engine/staged/member.h"

#include <algorithm>
#include <utility>

#include "engine/base/parallel.h"
#include "engine/device/mirrored_cache.h"
#include "engine/device/padding.h"
#include "engine/math/vector.h"

namespace mxrec::staged {
namespace {

using channels::Item;

Item PaddedRows(const int32_t* rows, size_t n, int64_t length, int32_t padding) {
  Item item = Item::Allocate<int32_t>({length});
  int32_t* out = item.data<int32_t>();
  std::fill(std::copy_n(rows, n, out), out + length, padding);
  return item;
}

std::string Refusal(const Table& table) {
  return "Table '" + table.config().name +
         "' refused a step, because the table changed during its swap. Run one training step at a "
         "time, and initialize, restore, evict or assign only between steps.";
}

}  // namespace

// The table's lock, with this member as its Lookahead. Another planner's member has then yielded.
class Member::Turn : public Table::Locked {
 public:
  explicit Turn(Member& member) : Locked(*member.table_, Access::kAny, &member) {
    lookahead() = &member;
  }
};

Member::Member(const PlannerSpec& spec, size_t index, std::shared_ptr<Table> table, int64_t scope)
    : spec_(spec),
      size_(spec.sizes[index]),
      table_(std::move(table)),
      h2d_(spec.Open(std::to_string(index) + "_h2d", channels::Direction::kToDevice, scope, true)),
      d2h_(spec.Open(std::to_string(index) + "_d2h", channels::Direction::kToHost, scope, true)) {
  if (is_mirrored() && table_->config().layout.weights().dtype != DType::kFloat32) {
    noise_ = spec.Open(std::to_string(index) + "_noise", channels::Direction::kToDevice, scope);
  }
}

Member::~Member() {
  try {
    Table::Locked locked(*table_, Access::kKeepsRows, this);
    if (locked.lookahead() != this) return;
    locked.lookahead() = nullptr;
    try {
      Yield(locked, Access::kAny);
    } catch (const std::exception&) {
      locked.Replace(nullptr);  // Records are lost, so nobody must save what is left.
    }
  } catch (const std::exception&) {
    // Another planner's member could not yield, so the table has nothing of this one.
  }
}

// Planning.

void Member::CatchUp() {
  Table::Locked locked(*table_, Access::kKeepsRows, this);
  if (locked.lookahead() == this) Finish(locked);
}

bool Member::PlanAhead(const BatchKeys& guess) {
  Table::Locked locked(*table_, Access::kKeepsRows, this);
  // Of two planners, the one whose step came last plans ahead.
  if (locked.lookahead() == nullptr) locked.lookahead() = this;
  if (locked.lookahead() != this) return false;
  Finish(locked);
  if (plan_) return is_in(Phase::kPlanned);
  RowStore* store = locked.store_if_writable();
  if (store == nullptr || store->schedule().waits) return false;
  if (locked.batches().back().swap.ticket != kNoTicket) return false;
  if (store->config().keeps_history() && !guess.has_counts()) return false;
  if (!expects_update_) GiveUpOnUpdate(locked);
  MakePlan(locked, guess, locked.batches().KeepsPins(std::nullopt), false);
  return true;
}

void Member::MakePlan(Table::Locked& locked, const BatchKeys& keys, bool keeps_pins,
                      bool is_counted) {
  RowStore& store = locked.store();
  Plan plan;
  plan.keys = keys;
  plan.length = PaddedLength(store.config(), keys.padded_size(), size_);
  plan.keeps_pins = keeps_pins;
  plan.rows.resize(keys.size());
  plan.rehearsal = store.Rehearse(keys.keys(), is_counted ? nullptr : keys.counts(), keys.size(),
                                  !keeps_pins, plan.rows.data());
  plan_ = std::move(plan);
  ++plans_made_;
  try {
    Describe(locked, *plan_);
    h2d_->Clear();
    spec_.Send(*h2d_, channels::Message::Of({plan_->incoming}));
  } catch (...) {
    Cancel(locked);
    throw;
  }
}

// Makes the messages: `lookup_` and `plan.incoming`.
void Member::Describe(Table::Locked& locked, Plan& plan) {
  RowStore& store = locked.store();
  const TableConfig& config = store.config();
  const std::vector<SwapPlan::Move>& moves = plan.rehearsal.plan.moves;
  const size_t n = plan.rows.size();
  std::vector<int32_t> out_rows;
  for (const SwapPlan::Move& move : moves) {
    plan.in_rows.push_back(move.row);
    if (move.victim != kNoKey && !is_mirrored()) out_rows.push_back(move.row);
  }
  std::optional<Mirror> mirror;
  if (is_mirrored()) {
    mirror.emplace(locked);
    size_t next = 0;  // The moves are in the order of the keys.
    for (const int32_t row : plan.rows) {
      if (next < moves.size() && moves[next].row == row) {
        ++next;
      } else if (row != kNoRow && !mirror->IsCurrent(row)) {
        plan.in_rows.push_back(row);
      }
    }
  }

  const auto length_of = [&](const std::vector<int32_t>& rows) {
    return size_ == kUnpadded ? static_cast<int64_t>(rows.size())
                              : std::min(config.cache_rows, plan.length);
  };
  // So that a card never scatters nothing.
  const int64_t in_length = std::max<int64_t>(length_of(plan.in_rows), is_mirrored());
  plan.out_length = is_mirrored() ? 0 : length_of(out_rows);
  const auto floats = static_cast<int64_t>(RecordFloats(config));
  plan.incoming = Item::Allocate<float>({in_length, floats});
  float* records = plan.incoming.data<float>();
  store.ReadIncoming(plan.rehearsal.plan, AsBytes(records));
  for (size_t i = moves.size(); i < plan.in_rows.size(); ++i) {
    for (size_t f = 0; f < config.layout.size(); ++f) {
      CopyRow(AsBytes(records + i * floats) + config.layout[f].offset,
              mirror->records().At(f, plan.in_rows[i]), config.layout[f].bytes());
    }
  }
  std::fill(records + plan.in_rows.size() * floats, records + in_length * floats, kSpareValue);

  const Item update_rows = PaddedRows(plan.rows.data(), n, plan.length, kNoRow);
  const Item rows = Item::Allocate<int32_t>({plan.length});
  const Item found = Item::Allocate<int32_t>({plan.length});
  int32_t* const given = update_rows.data<int32_t>();
  std::transform(given, given + plan.length, rows.data<int32_t>(),
                 [](int32_t row) { return std::max(row, 0); });
  std::transform(given, given + plan.length, found.data<int32_t>(),
                 [](int32_t row) { return row != kNoRow; });
  locked.MaskPadding(plan.keys.keys(), n, given);
  const int32_t spare = SpareRow(config);
  lookup_ = {rows, update_rows, found,
             PaddedRows(plan.in_rows.data(), plan.in_rows.size(), in_length, spare),
             PaddedRows(out_rows.data(), out_rows.size(), plan.out_length, spare)};
}

void Member::Cancel(Table::Locked& locked) {
  if (!plan_) return;
  if (is_mirrored() && !plan_->in_rows.empty()) {
    // A run that has read a stale go may write them.
    Mirror mirror(locked);
    for (const int32_t row : plan_->in_rows) mirror.SetCurrent(row, false);
  }
  locked.store().Forget();
  plan_.reset();
}

// A step.

// Whatever steps came before are over.
void Member::Prepare(Table::Locked& locked) {
  if (is_in(Phase::kBegun)) Settle(locked);
  if (is_in(Phase::kSwapped)) Finish(locked);
  is_committed_early_ = false;
  if (!unreported_) return;
  expects_update_ = false;
  Cancel(locked);
  GiveUpOnUpdate(locked);
}

bool Member::Fits(Table::Locked& locked, BatchId batch, const BatchKeys& keys) {
  RowStore& store = locked.store();
  if (store.config().keeps_history() && !keys.has_counts()) {
    Fail(Code::kInvalidArgument, "A step sent the ", keys.size(), " keys of table '",
         store.config().name, "' without their counts.");
  }
  return is_in(Phase::kPlanned) && plan_->keeps_pins == locked.batches().KeepsPins(batch) &&
         !store.schedule().waits && store.HasAdmissionOf(plan_->rehearsal) &&
         plan_->length == PaddedLength(store.config(), keys.padded_size(), size_) &&
         plan_->keys.HasKeysOf(keys);
}

// A hint has each key's occurrences, where a lookup may count them with a weight.
bool Member::Admits(RowStore& store, const BatchKeys& keys, bool is_counted) {
  if (!is_counted && keys.HasCountsOf(plan_->keys)) return true;
  return store.AdmitsTheSame(plan_->rehearsal, keys.keys(), is_counted ? nullptr : keys.counts(),
                             keys.size(), plan_->rows.data());
}

bool Member::SharesCounts() {
  Turn locked(*this);
  return locked.store().shares_counts();
}

bool Member::IsReadyFor(BatchId batch, const BatchKeys& keys) {
  Turn locked(*this);
  Prepare(locked);
  RowStore& store = locked.store();
  return !store.shares_counts() && Fits(locked, batch, keys) && Admits(store, keys, false);
}

bool Member::Begin(BatchId batch, const BatchKeys& keys) {
  Turn locked(*this);
  Prepare(locked);
  d2h_->Clear();
  if (noise_) noise_->Clear();
  RowStore& store = locked.store();
  BatchQueue& batches = locked.batches();
  const bool keeps_pins = batches.KeepsPins(batch);
  bool is_ready = Fits(locked, batch, keys);
  if (!is_ready) {
    Cancel(locked);
    Finish(locked);
    if (!is_mirrored()) DeviceCache(locked).Settle();
    if (store.schedule().waits && !keeps_pins) {
      batches.End();
      store.Evict();
    }
  }
  // A table that comes later in this step must find these counts.
  const bool is_counted = store.shares_counts();
  if (is_counted) store.Observe(keys.keys(), keys.counts(), keys.size(), keys.Time());
  is_ready = is_ready && Admits(store, keys, is_counted);
  if (!is_ready) {
    Cancel(locked);
    Finish(locked);
    MakePlan(locked, keys, keeps_pins, is_counted);
  }
  plan_->is_new_batch = batches.EnterRehearsed(batch, keys.keys(), keys.size());
  batch_ = batch;
  plan_->phase = Phase::kBegun;
  plan_->keys = keys;
  plan_->is_counted = is_counted;
  return plan_->was_ready = is_ready;
}

bool Member::IsRecords(const channels::Message& message, size_t n) const {
  return message.items.size() == 1 && message.items[0].type == channels::DataType::kFloat &&
         message.items[0].bytes.size == n * table_->config().layout.record_bytes();
}

Item Member::ReceiveRecords(size_t n, const char* what) {
  const std::optional<channels::Message> message = d2h_->Receive(spec_.timeout);
  const std::string& name = table_->config().name;
  if (!message) {
    Fail(Code::kDeadlineExceeded, "Table '", name, "' waited ", spec_.timeout.count() / 1000.0,
         " s for a step's ", what, ". The device has stalled: see its log.");
  }
  if (!IsRecords(*message, n)) {
    Fail(Code::kInvalidArgument, "Table '", name, "' expected ", n, " records as a step's ", what,
         ", and got ", message->items.empty() ? "none" : message->items[0].Describe(), ".");
  }
  return message->items[0];
}

void Member::Swapped() {
  Turn locked(*this);
  if (std::exchange(is_committed_early_, false)) return;
  if (!is_in(Phase::kBegun)) Fail(Code::kFailedPrecondition, Refusal(*table_));
  if (!is_mirrored()) plan_->victims = ReceiveRecords(plan_->out_length, "victims");
  plan_->phase = Phase::kSwapped;
}

channels::Channel& Member::noise() const {
  if (noise_) return *noise_;
  Fail(Code::kInvalidArgument, "A step asked how to round an update of table '",
       table_->config().name, "', whose rows are float32.");
}

void Member::SendNoise(const Item& rows) {
  Turn locked(*this);
  Finish(locked);  // Only then do the rows have this step's keys.
  const Item item = Item::Allocate<int64_t>({static_cast<int64_t>(rows.size())});
  FillNoise(locked.store(), rows.data<int32_t>(), rows.size(), item.data<int64_t>());
  spec_.Send(noise(), channels::Message::Of({item}));
}

void Member::Updated(bool skipped, const Item& rows) {
  Turn locked(*this);
  Finish(locked);
  const int32_t* const begin = rows.data<int32_t>();
  const int32_t* const end = begin + rows.size();
  const int64_t cache_rows = locked.config().cache_rows;
  Mirror mirror(locked);
  const auto set_current = [&](bool is_current) {
    for (const int32_t* row = begin; row != end; ++row) {
      if (*row >= 0 && *row < cache_rows) mirror.SetCurrent(*row, is_current);
    }
  };
  Item records;
  try {
    records = ReceiveRecords(rows.size(), "update");
    locked.BeforeUpdate(batch_);
  } catch (...) {
    Cancel(locked);
    set_current(false);
    throw;
  }
  // The plan has the old record of a row that the device lacked.
  const auto is_lacking = [&](int32_t row) {
    return row >= 0 && row < cache_rows && !mirror.IsCurrent(row);
  };
  if (std::any_of(begin, end, is_lacking)) {
    Cancel(locked);
    set_current(true);
  }
  locked.store().counters().skipped_updates += skipped;
  if (!skipped) locked.store().NextRounding();
  update_ = Update{rows, records};
  unreported_.reset();
  expects_update_ = true;
}

void Member::Overwritten(const Item& rows) {
  Turn locked(*this);
  Finish(locked);
  Mirror mirror(locked);
  const int32_t* const begin = rows.data<int32_t>();
  for (const int32_t* row = begin; row != begin + rows.size(); ++row) {
    if (*row >= 0 && *row < locked.config().cache_rows) mirror.SetCurrent(*row, false);
  }
}

void Member::Abandon() {
  Table::Locked locked(*table_, Access::kKeepsRows, this);
  if (locked.lookahead() != this) return;
  Finish(locked);
  is_in(Phase::kBegun) ? Settle(locked) : Cancel(locked);
  GiveUpOnUpdate(locked);
  is_committed_early_ = false;
}

// What is put off.

// A throw leaves the rest for the next call.
void Member::Finish(Table::Locked& locked) {
  if (update_) {
    const TableConfig& config = locked.config();
    HostCache& mirror = Mirror(locked).records();
    const int32_t* rows = update_->rows.data<int32_t>();
    const std::byte* records = AsBytes(update_->records.data<float>());
    const RecordLayout& layout = config.layout;
    const size_t bytes = layout.record_bytes();
    ParallelFor(update_->rows.size(), GrainOfBytes(bytes), [&](size_t begin, size_t end) {
      for (size_t i = begin; i < end; ++i) {
        if (rows[i] < 0 || rows[i] >= config.cache_rows) continue;
        for (size_t f = 0; f < layout.size(); ++f) {
          CopyRow(mirror.At(f, rows[i]), records + i * bytes + layout[f].offset, layout[f].bytes());
        }
      }
    });
    update_.reset();
  }
  if (!is_in(Phase::kSwapped)) return;
  Commit(locked);
  plan_.reset();
}

void Member::Commit(Table::Locked& locked) {
  RowStore& store = locked.store();
  Plan& plan = *plan_;
  const BatchKeys& keys = plan.keys;
  if (!std::exchange(plan.is_counted, true) && store.config().keeps_history()) {
    store.Count(keys.keys(), keys.counts(), keys.size(), keys.Time());
  }
  if (store.config().max_increments > 0) store.SetDirty(keys.keys(), keys.size());
  const std::byte* incoming = AsBytes(plan.incoming.data<float>());
  if (is_mirrored()) {
    Mirror mirror(locked);
    store.Perform(plan.rehearsal, nullptr, incoming);
    for (const int32_t row : plan.in_rows) mirror.SetCurrent(row, plan.phase == Phase::kSwapped);
    unreported_ = Unreported{std::move(plan.rows), plan.keeps_pins};
  } else {
    const bool has_copy = DeviceCache(locked).Expect(plan.rehearsal.plan, spec_.writes_through);
    store.Perform(plan.rehearsal, AsBytes(plan.victims.data<float>()),
                  has_copy ? incoming : nullptr);
  }
  store.counters().steps += plan.is_new_batch;
  ++(plan.was_ready ? store.counters().planned_ahead : store.counters().planned_late);
}

// The step has begun, and has not said that it has swapped.
void Member::Settle(Table::Locked& locked) {
  if (is_mirrored()) return Cancel(locked);
  if (plan_->victims.dims.empty()) {
    h2d_->Clear();
    const std::optional<channels::Message> sent =
        d2h_->Size() > 0 ? d2h_->Receive({}) : std::nullopt;
    if (!sent || !IsRecords(*sent, plan_->out_length)) return Cancel(locked);
    plan_->victims = sent->items[0];
  }
  // From the commit on it is a swap that was not confirmed, which DeviceCache knows how to settle.
  const std::byte* incoming = AsBytes(plan_->incoming.data<float>());
  PendingSwap swap{
      NewTicket(), plan_->rehearsal.plan, true, {incoming, incoming + plan_->incoming.bytes.size}};
  Commit(locked);
  plan_.reset();
  locked.batches().back().swap = std::move(swap);
  DeviceCache(locked).Settle();
}

// The device may have begun an update, and the mirror will not get it.
void Member::GiveUpOnUpdate(Table::Locked& locked) {
  if (!unreported_) return;
  Mirror mirror(locked);
  for (const int32_t row : unreported_->rows) {
    if (row != kNoRow) mirror.SetCurrent(row, false);
  }
  for (int32_t row = 0; unreported_->has_earlier_rows && row < locked.config().cache_rows; ++row) {
    mirror.SetCurrent(row, false);
  }
  unreported_.reset();
}

void Member::Yield(Table::Locked& locked, Access access) {
  Finish(locked);
  if (access == Access::kKeepsRows) return;
  if (is_mirrored() && is_in(Phase::kBegun)) {
    // A card's step may well be alive, and its swap needs nothing from it.
    Commit(locked);
    plan_.reset();
    is_committed_early_ = true;
  }
  SettleSwap(locked);
  Cancel(locked);
  GiveUpOnUpdate(locked);
}

void Member::SettleSwap(Table::Locked& locked) {
  if (is_mirrored() || !is_in(Phase::kBegun)) return;
  Settle(locked);
  if (spec_.shared_memory) return;
  // If the step is alive after all, it may be waiting for the records that were just cleared.
  try {
    h2d_->Send(channels::Message::Abnormal(Code::kFailedPrecondition, Refusal(*table_)), {});
  } catch (const Error&) {
    // The channel is closed, and says so itself.
  }
}

}  // namespace mxrec::staged
