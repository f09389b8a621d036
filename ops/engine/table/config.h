#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "engine/base/keys.h"
#include "engine/table/record_layout.h"

namespace mxrec {

class FileSystem;

constexpr int kMaxDim = 8192;
constexpr int64_t kMaxRamRows = int64_t{1} << 30;  // For the cache, and again for DDR, on one rank.
constexpr int64_t kOff = -1;

enum class Distribution { kConstant, kUniform, kNormal, kTruncatedNormal };

// How a key gets a row from a sample that has none of its number. Each keeps more of the sample's
// structure than the next, and gives fewer different rows.
enum class Sampling { kRows, kSignedRows, kColumns };

// A new row is `center + spread * x`, where x is 0, uniform on [-1, 1), standard normal, or
// standard normal cut at two deviations. Or else it comes from `sample`.
struct InitializerConfig {
  Distribution distribution = Distribution::kConstant;
  float center = 0;
  float spread = 0;
  std::vector<float> constant_row;  // If not empty, `dim` values that replace `center`.
  uint64_t seed = 0;
  std::vector<float> sample{};  // [rows, dim]. Key k starts with row k, if there is one.
  Sampling sampling = Sampling::kRows;
};

// One rank's share of one table. Mirrors `mx_rec.config.table.TableConfig`.
struct TableConfig {
  std::string name;
  uint64_t id = 0;  // Names the table in this process, across the sessions that run its graph.
  RecordLayout layout;
  InitializerConfig initializer;
  std::vector<Key> padding_keys;  // Sorted. Their rows are never updated.

  int64_t cache_rows = 1;
  int64_t cache_start_rows = 0;  // If not 0, it uses only these until a step needs more.
  int64_t ddr_rows = 0;          // With SSD, DDR spills beyond this many rows.
  int64_t ssd_rows = 0;          // 0 for no SSD tier.
  bool unlimited = false;
  int64_t max_ram_bytes = kOff;  // Covers the index, the key history and the DDR tier.
  std::vector<std::string> ssd_directories;
  bool evicts_when_full = false;
  bool keep_strings = false;

  // Either threshold costs about 40 bytes of RAM for each key seen.
  int64_t access_threshold = kOff;
  int64_t eviction_threshold = kOff;
  int64_t count_per_occurrence = 1;
  bool rec_sdk_admission = false;  // See Admission.

  // A read of a key with no row gives the row that the key would start with, in place of zeros.
  bool reads_initial_rows = false;

  bool read_only = false;      // The graph has no training lookup of this table.
  int64_t max_increments = 0;  // Incremental saves between two full ones; 0 for always full.
  // A restore gives it the checkpoint's slots, and an optimizer then claims them: see KeyedTable.
  bool takes_saved_slots = false;

  int rank = 0;
  int ranks = 1;
  bool replicated = false;  // Every rank holds every key, in place of those that it owns.

  FileSystem* file_system = nullptr;  // Not owned; null for the real one. Tests inject faults here.

  int dim() const { return static_cast<int>(layout.weights().width); }
  DType value_dtype() const { return layout.weights().dtype; }
  int64_t capacity() const;
  int64_t first_cache_rows() const { return cache_start_rows > 0 ? cache_start_rows : cache_rows; }
  bool keeps_history() const {
    return access_threshold != kOff || eviction_threshold != kOff || evicts_when_full;
  }
  // It needs to know which keys are cold, and gets no timestamps.
  bool clock_counts_steps() const { return evicts_when_full && eviction_threshold == kOff; }
};

// Reads the `name=value` lines that a graph stores (see docs/formats.md). Throws on anything else.
TableConfig ParseConfig(std::string_view text);

}  // namespace mxrec
