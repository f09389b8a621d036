#include "engine/checkpoint/rec_sdk/columns.h"

#include <algorithm>
#include <cstring>
#include <set>

#include "engine/table/config.h"

namespace mxrec::checkpoint::rec_sdk {
namespace {

constexpr char kMerged[] = "/slice.data", kAttribute[] = "/slice.attribute";

bool IsAmong(std::string_view name, std::initializer_list<std::string_view> names) {
  return std::find(names.begin(), names.end(), name) != names.end();
}

// The dim that a merged column's attribute gives, once its data has been found to agree.
int CheckAttribute(const std::string& column, bool is_keys) {
  const std::string path = column + kAttribute, bytes = ReadSmallFile(path);
  const size_t count = is_keys ? 2 : 3;
  const char* form = is_keys ? "[n, 8]" : "[n, dim, 4]";
  if (bytes.size() != count * 8) {
    Damaged(path, "must be the ", count, " int64 ", form, ", and has ", bytes.size(), " bytes");
  }
  int64_t numbers[3];
  std::memcpy(numbers, bytes.data(), bytes.size());
  const int64_t n = numbers[0], dim = is_keys ? 1 : numbers[1], width = numbers[count - 1];
  if (n < 0 || dim < 1 || dim > kMaxDim || width != (is_keys ? 8 : 4)) {
    Damaged(path, "must hold ", form, ", with a dim from 1 to ", kMaxDim);
  }
  const uint64_t size = SizeOf(column + kMerged), row_bytes = dim * width;
  if (size % row_bytes != 0 || size / row_bytes != static_cast<uint64_t>(n)) {
    Damaged(column + kMerged, "has ", size, " bytes, and '", path, "' says ", n, " times ",
            row_bytes);
  }
  return static_cast<int>(dim);
}

// Adds a column of floats to each part of `table`, whose keys are there already.
// Gives whether it is row-wise.
bool AddField(Columns& table, const std::string& column, bool may_be_row_wise = false) {
  const std::vector<std::string> slices = SlicesIn(column);
  const bool is_merged = slices[0] == column + kMerged;
  if (slices.size() != table.parts.size() ||
      is_merged != (table.parts[0].keys == table.folder + "/key" + kMerged)) {
    Fail(Code::kDataLoss, "'", column, "' does not have the slices that '", table.folder,
         "/key' has: the part of one rank or more is missing, or their merge was cut short. Use "
         "another checkpoint.");
  }
  int dim = table.dim;
  bool is_row_wise = false;
  if (is_merged) {
    const int stated = CheckAttribute(column, false);
    is_row_wise = may_be_row_wise && dim > 1 && stated == 1;
    if (dim != 0 && dim != stated && !is_row_wise) {
      Damaged(column + kAttribute, "has another dim than the rows");
    }
    dim = stated;
  }
  for (size_t i = 0; i < slices.size(); ++i) {
    const uint64_t size = SizeOf(slices[i]), count = table.parts[i].count;
    if (dim == 0 && count != 0) dim = std::clamp<uint64_t>(size / count / 4, 1, kMaxDim);
    if (size != count * dim * 4) {
      Damaged(slices[i], "has ", size, " bytes, which are not rows of dim ", dim, " for the ",
              count, " keys of '", table.parts[i].keys, "'");
    }
  }
  if (!is_row_wise) table.dim = dim;
  for (size_t i = 0; i < slices.size(); ++i) table.parts[i].field_files.push_back(slices[i]);
  return is_row_wise;
}

// What file managers and archivers leave behind, and what `export()` writes.
bool IsLitter(const std::string& name) {
  return name[0] == '.' || IsAmong(name, {"__MACOSX", "Thumbs.db", "key-emb.npy"});
}

}  // namespace

bool IsBuiltInSlot(const std::string& name) {
  return IsAmong(
      name, {"LazyAdam_momentum", "LazyAdam_velocity", "LazyAdamByAddress_momentum",
             "LazyAdamByAddress_velocity", "Adagrad_accumulator", "ftrl_accum", "ftrl_linear"});
}

std::vector<std::string> SlicesIn(const std::string& column) {
  std::vector<std::string> slices;
  std::set<uint64_t> ranks;
  for (const std::string& name : IsDirectory(column) ? Disk().List(column) : slices) {
    if (const auto rank = NumberBetween("slice_", name, ".data")) {
      slices.push_back(column + "/" + name);
      ranks.insert(*rank);
    }
  }
  if (slices.empty()) return {column + kMerged};
  if (Exists(column + kMerged) || Exists(column + kAttribute)) {
    Fail(Code::kDataLoss, "'", slices[0],
         "' is the part of one rank, and lies beside merged files: "
         "a save was cut short there. Use another checkpoint.");
  }
  for (uint64_t rank = 0; rank < slices.size(); ++rank) {
    if (ranks.count(rank) != 0) continue;
    Fail(Code::kDataLoss, "'", column, "' lacks slice_", rank,
         ".data, the part of one rank. "
         "Gather the files of every host in one directory, or use another checkpoint.");
  }
  return slices;
}

Columns OpenColumns(const std::string& folder, const std::vector<std::string>& slots,
                    const std::set<std::string>& row_wise_slots) {
  if (Exists(folder + "/evicted_key")) {
    Fail(Code::kFailedPrecondition, "'", folder,
         "' holds only the changes since an earlier checkpoint. Use a whole export.");
  }
  Columns table;
  table.folder = folder;
  for (const std::string& slice : SlicesIn(folder + "/key")) {
    if (slice == folder + "/key" + kMerged) CheckAttribute(folder + "/key", true);
    const uint64_t size = SizeOf(slice), count = size / sizeof(Key);
    if (size % sizeof(Key) != 0) Damaged(slice, "has ", size, " bytes, which are not whole keys");
    table.parts.push_back({slice, count, {}, false, count, false});
    table.keys += count;
  }
  // Each rank writes all of an is_dp table.
  const bool may_be_copies = std::all_of(table.parts.begin(), table.parts.end(), [&](auto& part) {
    return part.count == table.parts[0].count;
  });
  for (Part& part : table.parts) part.is_copy = may_be_copies;
  AddField(table, folder + "/embedding");

  for (const std::string& name : Disk().List(folder)) {
    if (IsLitter(name) || IsAmong(name, {"key", "embedding", "table_2_threshold", "history_record",
                                         "ddr_key_freq_map", "exclude_ddr_key_freq_map"})) {
      continue;
    }
    const bool is_slot = IsBuiltInSlot(name) || std::count(slots.begin(), slots.end(), name) != 0;
    if (!is_slot && (name.find('_') == std::string::npos || name == "key_count_map")) {
      table.skipped.push_back(folder + "/" + name);
      continue;
    }
    try {
      const bool may_be_row_wise = IsBuiltInSlot(name) ? row_wise_slots.count(name) != 0 : is_slot;
      if (AddField(table, folder + "/" + name, may_be_row_wise)) table.row_wise_slots.insert(name);
      table.slots.push_back(name);
    } catch (const Error&) {
      if (is_slot) throw;
      table.skipped.push_back(folder + "/" + name);
    }
  }
  return table;
}

}  // namespace mxrec::checkpoint::rec_sdk
