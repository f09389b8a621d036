#pragma once

#include <memory>

#include "engine/table/ddr_tier.h"
#include "engine/table/key_index.h"
#include "engine/table/options.h"
#include "engine/table/rows.h"
#include "engine/table/stats.h"

namespace mxrec {

// The tier below DDR. Every call is made under the table's lock; its own threads never touch
// `index` or `ddr`. Locations are those of the index, from kSsdBase up. A call that throws leaves
// every record readable where the index says it is.
class SsdTier {
 public:
  // The arguments outlive the tier. `ddr` keeps keys.
  static std::unique_ptr<SsdTier> Open(const TableOptions& options, KeyIndex* index, DdrTier* ddr);
  virtual ~SsdTier() = default;  // Removes its files.

  virtual size_t size() const = 0;
  virtual size_t ram_bytes() const = 0;
  virtual void AddStats(Stats* stats) const = 0;

  // Spills DDR until it holds at most `max_ddr_records` records in at most `max_ddr_bytes`, and
  // takes in what compaction has done. The only call that changes locations in the index.
  virtual void Settle(size_t max_ddr_records, size_t max_ddr_bytes) = 0;

  // Stores `records` [n, record_floats] and gives their locations, for the caller to index.
  virtual void Append(const Key* keys, const float* records, size_t n, Location* locations) = 0;
  // Fills `records` [n, record_floats], with many reads in flight.
  virtual void Read(const Key* keys, const Location* locations, size_t n, float* records) = 0;
  // A hint that Read will follow. Returns at once, and does not throw.
  virtual void ReadAhead(const Key* keys, const Location* locations, size_t n) = 0;
  // The record has left this tier. Does not throw.
  virtual void Free(Location location) = 0;
  // Every live record, at the disk's sequential rate.
  virtual void Scan(const RecordSink& sink) = 0;
};

}  // namespace mxrec
