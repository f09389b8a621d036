#pragma once

#include <cstdint>
#include <utility>
#include <vector>

#include "engine/base/keys.h"
#include "engine/base/pages.h"

namespace mxrec {

// Decides which row of the device cache each key gets. It never sees the rows' values.
//
// Replacement is a clock over 4-bit use counts. A key enters cold, and only cold keys leave. The
// hand cools warm keys only while cold ones are scarce, so a scan of one-off keys, however long,
// replaces nothing but other cold keys.
//
// Not thread-safe.
class CachePolicy {
 public:
  // Without `replaces` the caller never holds more keys than rows, and no state is kept for a row.
  // With `first_rows` it uses only that many until it is told to Grow.
  CachePolicy(size_t rows, bool replaces, size_t first_rows = 0);

  size_t rows() const { return rows_; }  // That it may use now.
  void Grow(size_t rows) { rows_ = rows; }

  size_t size() const { return is_rehearsing() ? before_.size : used_ - free_.size(); }
  size_t bytes() const;
  // How many rows Take can still give in this step.
  size_t available() const { return rows_ - (replaces_ ? pinned_ : size()); }

  // Unpins every row.
  void BeginStep();
  // Counts a use of each row and pins it. Negative rows are skipped.
  void Touch(const int32_t* rows, size_t n);

  // Pins `n <= available()` rows, free ones first. Each then gets either Assign or GiveBack.
  void Take(size_t n, int32_t* rows);
  Key occupant(int32_t row) const { return has_keys_ ? ~keys_.as<Key>()[row] : kNoKey; }
  const Key* complemented_keys() const { return keys_.as<Key>(); }
  void Assign(int32_t row, Key key) {
    if (has_keys_) keys_.as<Key>()[row] = ~key;
  }
  void GiveBack(int32_t row);

  // The row's key has left the table.
  void Free(int32_t row);

  // No row from here on has ever been taken.
  size_t end() const { return used_; }
  // Makes `occupant` work without `replaces`. If it returns true, Assign each row that has a key.
  bool KeepKeys();

  // Between BeginRehearsal and EndRehearsal come at most one BeginStep, Touch and Take, which
  // `size` and `bytes` do not show. Unless they are kept, all is then exactly as it was before
  // them.
  void BeginRehearsal();
  void EndRehearsal(bool keep);
  bool is_rehearsing() const { return is_rehearsing_; }

 private:
  struct Journal {
    size_t size, used, pinned, warm, hand;
    uint16_t epoch;
    std::vector<int32_t> freed;                        // The rows that Take took from `free_`.
    std::vector<std::pair<int32_t, uint16_t>> states;  // Each change's row, and its old state.
  };

  static constexpr int kUseBits = 4;
  static constexpr uint16_t kMaxUses = (1 << kUseBits) - 1;
  static constexpr uint16_t kMaxEpoch = 0xffff >> kUseBits;

  uint16_t* states() const { return states_.as<uint16_t>(); }
  void Note(const int32_t* rows, size_t n);
  void TakeVictims(size_t n, int32_t* rows);

  size_t rows_;
  size_t most_rows_;
  bool replaces_;
  bool has_keys_ = replaces_;
  Pages keys_;    // Complemented, so that untouched memory reads as kNoKey.
  Pages states_;  // The epoch of the last use, above the use count.
  uint16_t epoch_ = 1;
  size_t used_ = 0;
  size_t pinned_ = 0;
  size_t warm_ = 0;
  size_t hand_ = 0;
  std::vector<int32_t> free_;
  bool is_rehearsing_ = false;
  Journal before_{};
};

}  // namespace mxrec
