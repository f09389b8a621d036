#pragma once

#include <cstdint>
#include <vector>

#include "engine/math/optimizers.h"
#include "engine/table/table.h"

namespace mxrec {

// What an optimizer asks of the table that it updates.
struct SlotClaim {
  int64_t optimizer;  // Names it in this process. Not 0.
  bool is_new;        // It has made no update, so the slots of a checkpoint are not its own.
  std::vector<Slot> slots;
};

// A table whose cache the engine owns, and whose callers name rows by key alone. Nothing stays
// pinned between two calls, so they may come in any order. It holds the table's lock while it
// lives. Keys are distinct within a call.
class KeyedTable {
 public:
  explicit KeyedTable(Table& table) : table_(table), locked_(table) {}

  // Takes the cache's RAM now, and not as its rows are used.
  void Preallocate();

  // Counts and stamps the keys, ahead of LookUp. `time` may be kNoTime.
  void Observe(const Key* keys, const int32_t* occurrences, size_t n, int64_t time);
  // As Table::Fetch, in a batch of its own. `targets[i]` is i if that key takes a gradient, and
  // else kNoRow.
  void LookUp(const Key* keys, size_t n, float* values, int32_t* targets, bool* found);

  // Gives the table these slots, which takes a copy of its records if they change. An optimizer
  // that takes over from another starts them afresh, and the other is refused from then on.
  void Claim(const SlotClaim& claim);
  // Multiplies the rows by `1 - decay`, and applies `gradients` [n, dim], in whichever tier the
  // rows are. It passes over a key with no row, and counts, stamps and admits none.
  void Update(const OptimizerSpec& optimizer, float decay, const Key* keys, const float* gradients,
              size_t n);

 private:
  KeyedState& state();
  RowStore& Bound();
  void ChangeSlots(const TableConfig& config, bool keeps_values);
  template <typename Write>
  void WithCachedRows(const Key* keys, const float* values, size_t n, Write write);

  Table& table_;
  Table::Locked locked_;
};

}  // namespace mxrec
