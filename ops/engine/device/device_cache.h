#pragma once

#include <cstdint>
#include <memory>
#include <optional>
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

// Gives the RowNoise with which the next update is to round each of these rows, and 0 for padding.
// That update counts once it is whole, so one that is skipped or cancelled changes no later one.
void FillNoise(RowStore& store, const int32_t* rows, size_t n, int64_t* noise);

// A copy of a device's cache, in host memory. It takes RAM as its rows are written.
class HostCache {
 public:
  explicit HostCache(const TableConfig& config);  // `config` outlives it.

  const CacheBuffers& buffers() const { return buffers_; }
  std::byte* At(int32_t field, int32_t row) const {
    return buffers_.fields[field] + row * layout_[field].bytes();
  }
  // These take and give one row's `fields`, laid end to end.
  void Store(const FieldIndices& fields, int32_t row, const std::byte* packed);
  void AppendTo(std::vector<std::byte>* packed, const FieldIndices& fields, int32_t row) const;

 private:
  const RecordLayout& layout_;
  CacheBuffers buffers_;
};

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

  // With Access::kKeepsRows, all but Plan, Exchange and Confirm may be called.
  explicit DeviceCache(Table& table, Access access = Access::kAny);
  explicit DeviceCache(Table::Locked& locked);  // Which outlives it.

  // Counts, admits and places the keys of all the groups. With `mirrored` the host keeps a copy of
  // the cache from now on, so that Table::Read and a save work at any time, from any thread.
  Swap Plan(BatchId batch, const std::vector<DeviceFetch>& groups, bool mirrored);
  // Takes the records of `victim_rows`, and fills `incoming` with those for `rows`. Each has room
  // for this many records, and it returns how many it gave.
  size_t Exchange(Ticket ticket, const std::byte* victims, size_t victim_room, std::byte* incoming,
                  size_t incoming_room);
  void Confirm(Ticket ticket);
  void Settle();
  // Notes that the device is to carry out this plan. Returns whether the host keeps a copy, which
  // is then bound to the store.
  bool Expect(const SwapPlan& plan, bool mirrored);

  // See RowStore::ReadUncached.
  void Read(const Key* keys, size_t n, std::byte* weights, bool* found, int32_t* cached_rows);

  // As Table::LeaseRows.
  std::shared_ptr<void> BeginUpdate(BatchId batch);
  // See FillNoise. The next FinishUpdate counts the update.
  void Noise(const int32_t* rows, size_t n, int64_t* noise);
  // Gives the mirror, if there is one, what the update wrote. `records` has these `fields` of
  // each row. Rows beyond the cache are skipped.
  void FinishUpdate(bool skipped, const FieldIndices& fields, const int32_t* rows,
                    const std::byte* records, size_t n);

  // A save copies the cache to the host in pieces, in order from row 0. This gives how many of the
  // rows in [begin, end), from the first, have ever held a key.
  size_t RowsToCopy(size_t begin, size_t end);
  // Takes whole records. After the last piece the store can read its cached rows, until they
  // change.
  void Copy(const int32_t* rows, const std::byte* records, size_t n, bool is_last);

 private:
  void CheckTicket(Ticket ticket, bool exchanged) const;
  void Store(const FieldIndices& fields, const int32_t* rows, const std::byte* records, size_t n);
  FieldIndices AllFields() const;
  void DropStaleCopy();

  const TableConfig& config_;
  std::optional<Table::Locked> own_lock_;
  Table::Locked& locked_;
  DeviceState& state_;
  PendingSwap& swap_;
};

}  // namespace mxrec
