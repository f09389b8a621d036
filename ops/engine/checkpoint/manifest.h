#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <string_view>
#include <vector>

#include "engine/table/record_layout.h"
#include "engine/table/rows.h"

namespace mxrec::checkpoint {

constexpr int kManifestVersion = 2;
constexpr int kRowFileVersion = 1;
// Only a table that keeps strings is written in these, so earlier releases open all the others.
constexpr int kManifestVersionWithStrings = 3;
constexpr int kRowFileVersionWithStrings = 2;
// Likewise for a table with 16-bit weights or a row-wise slot.
constexpr int kManifestVersionWithSmallRecords = 4;
constexpr int kRowFileVersionWithSmallRecords = 3;
constexpr int kRowFileVersionWithSmallRecordsAndStrings = 4;
constexpr size_t kMaxRecordBytes = size_t{16} << 20;

// What one file holds.
struct Segment {
  uint64_t id = 0;  // Random, so that a save never writes over a file of an earlier one.
  uint64_t bytes = 0;
  uint64_t records = 0;
  uint64_t histories = 0;
  uint64_t removals = 0;
  uint32_t checksum = 0;
};

// One rank's keys.
struct Shard {
  uint32_t number = 0;
  uint64_t keys = 0;
  int64_t clock = kNoTime;
  std::optional<uint64_t> seed;
  std::vector<Segment> segments;  // A full save, then its increments.
  TableState state;
  uint64_t id_offset = 0;

  // Its share of the table's RowsId: the sum of its files' ids and `id_offset`.
  uint64_t RowsId() const;
  void SetRowsId(uint64_t id) { id_offset += id - RowsId(); }
};

// What a table was looked up with. A string is stored as its fingerprint.
enum class KeyType { kUnknown, kInteger, kString };
constexpr std::string_view kKeyTypeNames[] = {"unknown", "integer", "string"};

using SavedCounters = std::map<std::string, int64_t>;

// The dense variable that a table has replaced, as a checkpoint from before that holds it.
struct SavedVariable {
  uint64_t first_row = 0;  // The table has `rows` from here on: all of them, or one partition's.
  uint64_t rows = 0;
  uint64_t total_rows = 0;
  std::vector<std::string> tensors;  // The names of the weights, and then of each slot.
};

// A table's entry in the TensorFlow checkpoint. See docs/formats.md.
struct Manifest {
  std::string name;
  int dim = 1;
  std::vector<std::string> slots;
  bool has_history = false;
  SavedCounters counters;
  uint32_t shard_count = 0;  // 0 for a table that is not saved.
  std::vector<Shard> shards;
  KeyType key_type = KeyType::kUnknown;
  bool is_of_rec_sdk = false;      // It has no shard, and its rows are in Rec SDK's files.
  int version = kManifestVersion;  // That it was read in.
  // With this too it has no shard. Only graphs hold such a manifest.
  std::optional<SavedVariable> variable{};
  bool has_strings = false;  // Each record comes with the string that its key is a fingerprint of.
  DType dtype = DType::kFloat32;           // Of the weights.
  std::set<std::string> row_wise_slots{};  // Those of `slots` that have one value, and not `dim`.

  bool has_small_records() const { return dtype != DType::kFloat32 || !row_wise_slots.empty(); }
  size_t weight_bytes() const { return RowBytes(dtype, dim); }
  size_t record_bytes() const {
    const size_t narrow = row_wise_slots.size();
    return weight_bytes() + ((slots.size() - narrow) * dim + narrow) * sizeof(float);
  }
  // Of its records, or of the same with weights of another type. A slot starts at 0 in it, unless
  // `initial_values` has its name.
  RecordLayout Layout() const { return Layout(dtype); }
  RecordLayout Layout(DType weights, const std::map<std::string, float>& initial_values = {}) const;
  bool HasSchemaOf(const Manifest& other) const;
  std::string FileName(const Segment& segment) const;
  std::string Text() const;
  // The largest value of each name, over the shards.
  TableState State() const;
  // Two tables with one id serve the same rows. Other files give another id, unless it is set.
  uint64_t RowsId() const;
  void SetRowsId(uint64_t id) { shards.at(0).id_offset += id - RowsId(); }
};

// Reads a manifest that lists all its shards. Anything else is kDataLoss, and names `prefix`.
Manifest ParseManifest(std::string_view text, const std::string& prefix);
// Reads manifests laid end to end, each of which may list only some shards.
std::vector<Manifest> ParseParts(std::string_view text, const std::string& prefix);
// Reads lines of a name, a space and a number.
SavedCounters ParseCounters(std::string_view text, const std::string& prefix);

// `manifest`, saying that it is for `table`, whose keys are of `type`. Throws if it says otherwise.
std::string WithKeyType(std::string_view manifest, const std::string& prefix,
                        const std::string& table, KeyType type);

// Of "float32", "bfloat16" and "float16".
std::optional<DType> DTypeCalled(std::string_view name);

bool IsTableName(std::string_view name);
// The table that a file of ours belongs to; nothing for any other file's name.
std::optional<std::string> TableOfFile(std::string_view file_name);

}  // namespace mxrec::checkpoint
