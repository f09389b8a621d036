#pragma once

#include <optional>

#include "engine/staged/batch_keys.h"
#include "engine/staged/spec.h"
#include "engine/table/table.h"

namespace mxrec::staged {

// One table's part in a planner: its plan, and the channels that its records travel on.
//
//   kPlanned  The plan is a rehearsal, and its incoming records wait on h2d. The table shows
//   nothing
//             of it, and whoever takes the table's lock for Access::kAny undoes it.
//   kBegun    A step has it, and the device may be swapping. The table still shows nothing.
//   kSwapped  The device has swapped. Whoever takes the table's lock next first commits the step:
//             counts its keys, and makes the swap on the host. As a rule that is the planner.
//
// The next plan is made only after that commit. So a victim that is wanted again is in DDR by then,
// and any row of the step in progress may be the next victim: a cache of one step's keys is enough.
//
// A step that begins and never says that it has swapped is settled when the next one begins, or the
// table is to change. With Mode::kVictims the device takes its incoming records only after it has
// sent its victims. So once h2d is cleared, an empty d2h shows that nothing was written; otherwise
// the host has both kinds of record, and keeps both in DDR. With Mode::kMirror the host has all
// anyway, and only notes the rows that the device may have written.
//
// One thread at a time may call it. What the table's other users touch is under the table's lock.
class Member final : public Table::Lookahead {
 public:
  // `spec` outlives it. `scope` is that of its channels.
  Member(const PlannerSpec& spec, size_t index, std::shared_ptr<Table> table, int64_t scope);
  Member(const Member&) = delete;
  Member& operator=(const Member&) = delete;
  ~Member();

  Table& table() const { return *table_; }
  // Its part of the message on the lookup channel, and a number that changes whenever that does.
  const std::vector<channels::Item>& lookup() const { return lookup_; }
  int64_t plans_made() const { return plans_made_; }

  // Commits what is left of the last step.
  void CatchUp();
  // Plans for `guess`, unless a plan stands. Returns false if there can be none for now.
  bool PlanAhead(const BatchKeys& guess);
  // Whether Begin would use the plan that stands, whatever other members count meanwhile.
  bool IsReadyFor(BatchId batch, const BatchKeys& keys);
  // Whether it must begin after the members before it, and before those after it.
  bool SharesCounts();

  // A step. Begin plans it, unless the plan that stands is right for it, and says if that was so.
  bool Begin(BatchId batch, const BatchKeys& keys);
  void Swapped();
  // Puts what rounds an update of these rows on `noise`, which only a card's 16-bit table has.
  void SendNoise(const channels::Item& rows);
  channels::Channel& noise() const;
  // The records of these rows are on d2h.
  void Updated(bool skipped, const channels::Item& rows);
  // A step that was overtaken has written these rows, whichever keys they now hold.
  void Overwritten(const channels::Item& rows);
  // The step has failed, and so may have read what was sent for any other.
  void Abandon();

  void Yield(Table::Locked& locked, Access access) override;
  void SettleSwap(Table::Locked& locked) override;

 private:
  enum class Phase { kPlanned, kBegun, kSwapped };

  struct Plan {
    Phase phase = Phase::kPlanned;
    BatchKeys keys;
    int64_t length = 0;  // Of its rows, as they are sent.
    bool keeps_pins = false;
    Rehearsal rehearsal{};
    std::vector<int32_t> rows;     // Each key's, or kNoRow.
    std::vector<int32_t> in_rows;  // Those of the moves, then others that the device lacks.
    int64_t out_length = 0;
    channels::Item incoming, victims;
    // Once it has begun.
    bool is_counted = false, is_new_batch = false, was_ready = false;
  };

  // With Mode::kMirror: the last step that was committed, until it has sent its update.
  struct Unreported {
    std::vector<int32_t> rows;
    bool has_earlier_rows;  // Of earlier micro-batches, which its update writes too.
  };

  struct Update {
    channels::Item rows, records;
  };

  class Turn;

  void Prepare(Table::Locked& locked);
  bool Fits(Table::Locked& locked, BatchId batch, const BatchKeys& keys);
  bool Admits(RowStore& store, const BatchKeys& keys, bool is_counted);
  void MakePlan(Table::Locked& locked, const BatchKeys& keys, bool keeps_pins, bool is_counted);
  void Describe(Table::Locked& locked, Plan& plan);
  void Cancel(Table::Locked& locked);
  void Finish(Table::Locked& locked);
  void Commit(Table::Locked& locked);
  void Settle(Table::Locked& locked);
  void GiveUpOnUpdate(Table::Locked& locked);
  bool IsRecords(const channels::Message& message, size_t n) const;
  channels::Item ReceiveRecords(size_t n, const char* what);

  bool is_mirrored() const { return spec_.mode == Mode::kMirror; }
  bool is_in(Phase phase) const { return plan_ && plan_->phase == phase; }

  const PlannerSpec& spec_;
  const int64_t size_;
  const std::shared_ptr<Table> table_;
  const std::shared_ptr<channels::Channel> h2d_, d2h_;
  std::shared_ptr<channels::Channel> noise_;
  std::vector<channels::Item> lookup_;
  int64_t plans_made_ = 0;
  BatchId batch_ = 0;  // The last that began.

  // Under the table's lock.
  std::optional<Plan> plan_;
  std::optional<Unreported> unreported_;
  std::optional<Update> update_;  // Not in the mirror yet.
  bool is_committed_early_ = false;
  bool expects_update_ = true;
};

}  // namespace mxrec::staged
