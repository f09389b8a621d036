#include "engine/checkpoint/rec_sdk/saves.h"

#include <algorithm>
#include <filesystem>
#include <set>

#include "engine/checkpoint/rec_sdk/files.h"
#include "engine/checkpoint/rec_sdk/model_index.h"

namespace mxrec::checkpoint::rec_sdk {
namespace {

constexpr std::string_view kBaseStart = "sparse-", kDeltaStart = "delta-sparse-";

std::string Beside(const std::string& path, const std::string& name) {
  return std::filesystem::path(path).replace_filename(name);
}

std::string NameOf(const std::string& path) { return std::filesystem::path(path).filename(); }

Save SaveAt(const std::string& prefix, bool is_delta) {
  const std::string name = NameOf(prefix);
  const uint64_t step =
      NumberBetween("-", name.substr(std::min(name.size(), name.rfind('-')))).value_or(0);
  return {Beside(prefix, std::string(is_delta ? kDeltaStart : kBaseStart) + name), prefix, step,
          is_delta};
}

// The save that `entry` names in the series of `save`, whose steps may be padded with zeros.
Save Earlier(const Save& save, const IndexEntry& entry) {
  const size_t start = save.prefix.rfind('-') + 1;
  std::string step = std::to_string(entry.step);
  if (save.prefix[start] == '0' && step.size() < 8) step.insert(0, 8 - step.size(), '0');
  return SaveAt(save.prefix.substr(0, start) + step, entry.is_delta);
}

std::vector<std::string> TablesIn(const std::string& folder) {
  std::vector<std::string> tables;
  if (!IsDirectory(folder)) return tables;
  for (const std::string& name : Disk().List(folder)) {
    if (HoldsTable(folder, name)) tables.push_back(name);
  }
  return tables;
}

std::string IndexPath(const Save& save) { return Beside(save.folder, "model_index.json"); }

// Newest first, from the last one of this save's step.
std::vector<IndexEntry> EntriesFrom(const Save& save) {
  const std::string path = IndexPath(save);
  std::vector<IndexEntry> entries = ParseModelIndex(ReadSmallFile(path), path);
  while (!entries.empty() && entries.back().step != save.step) entries.pop_back();
  return {entries.rbegin(), entries.rend()};
}

[[noreturn]] void Gone(const Save& save, const std::string& prefix) {
  Fail(
      Code::kDataLoss, "Rec SDK's checkpoint '", prefix, "' needs '", save.folder,
      "', which is missing or holds no table. Rec SDK deletes all deltas when it saves a base, and "
      "a base by max_to_keep. Bring that folder back, or use a base that is still there.");
}

}  // namespace

bool HoldsTable(const std::string& folder, const std::string& table) {
  const std::string path = folder + "/" + table;
  return IsDirectory(path) && (IsDirectory(path + "/key") || IsDirectory(path + "/embedding"));
}

std::optional<std::string> FolderOf(const std::string& prefix) {
  const Save base = SaveAt(prefix, false), delta = SaveAt(prefix, true);
  const bool has_base = !TablesIn(base.folder).empty(), has_delta = !TablesIn(delta.folder).empty();
  if (has_base != has_delta) return has_base ? base.folder : delta.folder;
  if (Exists(IndexPath(base))) {
    std::vector<IndexEntry> entries;
    try {
      entries = EntriesFrom(base);
    } catch (const Error&) {
      if (has_base) throw;  // Or else nothing says that the file is Rec SDK's.
    }
    if (!entries.empty()) {
      const Save& listed = entries[0].is_delta ? delta : base;
      if (!has_base) Gone(listed, prefix);
      return listed.folder;
    }
  }
  return has_base ? std::optional(base.folder) : std::nullopt;
}

std::vector<Save> SavesUnder(const std::string& folder) {
  const std::string name = NameOf(folder);
  if (name.rfind(kBaseStart, 0) == 0) {
    return {SaveAt(Beside(folder, name.substr(kBaseStart.size())), false)};
  }
  if (name.rfind(kDeltaStart, 0) != 0) return {{folder, "", 0, false}};

  const Save newest = SaveAt(Beside(folder, name.substr(kDeltaStart.size())), true);
  const auto refuse = [&](const char* reason) {
    Fail(Code::kDataLoss, "'", folder, "' is a delta, with only the keys that had changed, and '",
         IndexPath(newest), "' ", reason, ". Copy the whole model directory, or use a base.");
  };
  if (!Exists(IndexPath(newest))) refuse("is not there to name its base");
  const std::vector<IndexEntry> entries = EntriesFrom(newest);
  if (entries.empty()) refuse("does not list its step");
  std::vector<Save> saves = {newest};
  for (const IndexEntry& entry : entries) {
    // A later step was left behind when the job went back to an earlier one.
    if (entry.step > saves.back().step || (entry.step == saves.back().step && entry.is_delta)) {
      continue;
    }
    saves.push_back(Earlier(newest, entry));
    if (TablesIn(saves.back().folder).empty()) Gone(saves.back(), newest.prefix);
    if (!entry.is_delta) break;
  }
  if (saves.back().is_delta) refuse("lists no base before it");
  return saves;
}

std::vector<std::string> TablesUnder(const std::string& folder) {
  std::set<std::string> tables;
  for (const Save& save : SavesUnder(folder)) {
    for (const std::string& table : TablesIn(save.folder)) tables.insert(table);
  }
  return {tables.begin(), tables.end()};
}

}  // namespace mxrec::checkpoint::rec_sdk
