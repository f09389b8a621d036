#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <vector>

#include "engine/device/device_cache.h"
#include "engine/table/table.h"

namespace mxrec {

// A cache on a device that runs its ops in batches of its own choosing. Two uses of a table may
// then share a batch, so neither can wait for the other, as those of a DeviceCache do.
//
// So the host has every cached record, and swaps in that mirror. It notes which of the device's
// rows are up to date. A lookup takes the others from the host, and only an update writes:
//
//   Begin -> the device writes the outdated records, and updates -> Finish takes the new ones
//
// An update that never finishes has not happened. This holds the table's lock while it lives.
class MirroredCache {
 public:
  struct Lookup {
    std::vector<int32_t> outdated;   // The indices of the keys whose weights the device lacks.
    std::vector<std::byte> weights;  // Those weights.
  };

  struct Update {
    FieldIndices fields;        // Those that it reads and writes.
    std::vector<int32_t> rows;  // Distinct, but for the padding, which is beyond the cache.
    // With these the host can stand in for the device.
    std::optional<OptimizerSpec> optimizer;
    std::shared_ptr<const float> gradients;  // [rows, dim]
  };

  struct Begun {
    Ticket ticket;
    std::shared_ptr<void> lease;  // Until it is dropped, the device may be writing.
    bool is_done;                 // The host has made the update, and the device must not.
    std::vector<int32_t> outdated_rows;
    std::vector<std::byte> records;  // The update's fields of those rows.
  };

  explicit MirroredCache(Table& table);

  // Counts, admits and swaps in the keys of all the groups. Until `reading` is dropped, the device
  // may be gathering their rows.
  std::vector<Lookup> Fetch(BatchId batch, const std::vector<DeviceFetch>& groups,
                            std::shared_ptr<void>* reading);
  // Copies one field of this batch's rows to `out`. It passes over the padding.
  void Gather(BatchId batch, int32_t field, const int32_t* rows, size_t n, std::byte* out);
  // Updates that would race on the device are made on the host. Throws if one has no spec.
  Begun Begin(BatchId batch, Update update);
  // `records` has the update's fields of each of its rows.
  void Finish(Ticket ticket, bool skipped, const std::byte* records, size_t bytes);

 private:
  friend struct MirrorState;
  struct Running;

  bool IsCached(int32_t row) const { return row >= 0 && row < config_.cache_rows; }
  size_t Bit(int32_t field, int32_t row) const { return row * config_.layout.size() + field; }
  void SetCurrent(const Update& update, bool is_current);
  bool Overlap(const Update& first, const Update& second) const;
  void ApplyOnHost(Running& running);

  const TableConfig& config_;
  Table::Locked locked_;
  MirrorState& state_;
};

// That mirror, for swaps that are staged. It lasts no longer than `locked`.
class Mirror {
 public:
  explicit Mirror(Table::Locked& locked);  // Binds it to the store.

  HostCache& records();
  // Whether the device has all of the row's record as the mirror has it.
  bool IsCurrent(int32_t row) const;
  void SetCurrent(int32_t row, bool is_current);

 private:
  const size_t fields_;
  MirrorState& state_;
};

}  // namespace mxrec
