#pragma once

#include <cstdint>
#include <memory>
#include <vector>

#include "engine/table/table.h"

namespace mxrec {

// One group's unique keys in a batch, and where its results go.
struct DeviceFetch {
  const Key* keys;
  size_t n;
  const int32_t* occurrences;  // Read only if the table keeps a history.
  int64_t time;
  int32_t* rows;         // Each key's cache row, or kNoRow.
  int32_t* update_rows;  // The same, but kNoRow for a padding key too.
};

// Counts, admits and places the keys of all the groups, once they have entered their batch.
SwapPlan PlanGroups(Table::Locked& locked, const std::vector<DeviceFetch>& groups);
// Room on the host for a copy of the cache.
Planes HostPlanes(const TableOptions& options);

// The host's side of a cache that host code cannot reach. It holds the table's lock while it lives.
//
// A swap is three calls, with the device's work between them:
//
//   Plan -> the device gathers the victims -> Exchange -> the device scatters -> Confirm
//
// It is pending from Plan to Confirm, and may be abandoned at any point. Plan, Read, RowsToCopy and
// Settle first settle such a swap: before Exchange nothing has moved, and after it the incoming
// records, of which the host kept a copy, return to DDR. So callers let one swap of a table finish
// before they make one of those calls. If they do not, the swap's next call throws.
class DeviceCache {
 public:
  struct Swap {
    Ticket ticket;
    std::vector<int32_t> victim_rows;  // For the device to gather.
    std::vector<int32_t> rows;         // For it to scatter into.
  };

  explicit DeviceCache(Table& table);

  // Counts, admits and places the keys of all the groups. With `mirrored` the host keeps a copy of
  // the cache from now on, so that Table::Read and a save work at any time, from any thread.
  Swap Plan(BatchId batch, const std::vector<DeviceFetch>& groups, bool mirrored);
  // Takes the records of `victim_rows`, and fills `incoming` with those for `rows`. Each has room
  // for this many records, and what `incoming` has to spare is zeroed.
  void Exchange(Ticket ticket, const float* victims, size_t victim_room, float* incoming,
                size_t incoming_room);
  void Confirm(Ticket ticket);
  void Settle();

  // See RowStore::ReadUncached.
  void Read(const Key* keys, size_t n, float* values, bool* found, int32_t* cached_rows);

  // As Table::LeaseRows.
  std::shared_ptr<void> BeginUpdate(BatchId batch);
  // Gives the mirror, if there is one, what the update wrote. `records` is [n, places.size() *
  // dim], and `places` says which planes those are. Rows beyond the cache are skipped.
  void FinishUpdate(bool skipped, const std::vector<int32_t>& places, const int32_t* rows,
                    const float* records, size_t n);

  // A save copies the cache to the host in pieces, in order from row 0. This gives how many of the
  // rows in [begin, end), from the first, have ever held a key.
  size_t RowsToCopy(size_t begin, size_t end);
  // Takes whole records. After the last piece the store can read its cached rows, until they
  // change.
  void Copy(const int32_t* rows, const float* records, size_t n, bool is_last);

 private:
  struct State;

  void CheckTicket(Ticket ticket, bool exchanged) const;
  void Store(const std::vector<int32_t>& places, const int32_t* rows, const float* records,
             size_t n);
  std::vector<int32_t> AllPlaces() const;
  void DropStaleCopy();

  const TableOptions& options_;
  Table::Locked locked_;
  State& state_;
  PendingSwap& swap_;
};

}  // namespace mxrec
