#pragma once

#include <memory>

#include "engine/table/config.h"
#include "engine/table/ddr_tier.h"
#include "engine/table/key_index.h"
#include "engine/table/rows.h"
#include "engine/table/stats.h"

namespace mxrec {

// The tier below DDR. Every call is made under the table's lock; its own threads never touch
// `index` or `ddr`. Locations are those of the index, from kSsdBase up. A call that throws leaves
// every record readable where the index says it is. See docs/storage.md.
class SsdTier {
 public:
  // The arguments outlive the tier. `ddr` keeps keys.
  static std::unique_ptr<SsdTier> Open(const TableConfig& config, KeyIndex* index, DdrTier* ddr);
  virtual ~SsdTier() = default;  // Removes its files.

  virtual size_t size() const = 0;
  // What grows with the records. Its I/O buffers have a fixed bound, and are not counted.
  virtual size_t ram_bytes() const = 0;
  virtual void AddStats(Stats* stats) const = 0;

  // Spills DDR until it holds at most `max_ddr_records` records in at most `max_ddr_bytes`, and
  // advances compaction. It may move any record that is not in the cache.
  virtual void Settle(size_t max_ddr_records, size_t max_ddr_bytes) = 0;
  // Whether DDR has reached the limits of the last Settle.
  virtual bool DdrIsFull() const = 0;
  // Stores a record, and indexes its key, which was absent. It may move records, as Settle does.
  virtual void Insert(Key key, const std::byte* record) = 0;

  // Fills `records` with `n` of them, with many reads in flight. Keys may repeat.
  virtual void Read(const Key* keys, const Location* locations, size_t n, std::byte* records) = 0;
  // A hint that Read will follow. Returns at once, and does not throw.
  virtual void ReadAhead(const Key* keys, const Location* locations, size_t n) = 0;
  // The record has left this tier. Does not throw.
  virtual void Free(Location location) = 0;
  // Every live record, at the disk's sequential rate. It writes nothing, so a full disk is no bar.
  virtual void Scan(const RecordSink& sink) = 0;
};

}  // namespace mxrec
