#include "engine/checkpoint/rec_sdk/saved_table.h"

#include <algorithm>
#include <filesystem>

#include "engine/checkpoint/folder.h"
#include "engine/checkpoint/rec_sdk/adam_steps.h"
#include "engine/checkpoint/rec_sdk/columns.h"
#include "engine/checkpoint/tensor_index.h"

namespace mxrec::checkpoint::rec_sdk {
namespace {

constexpr std::string_view kAdamByAddress = "LazyAdamByAddress_";

std::string SlotName(const std::string& folder_name) {
  const bool is_by_address = folder_name.rfind(kAdamByAddress, 0) == 0;
  return is_by_address ? "LazyAdam_" + folder_name.substr(kAdamByAddress.size()) : folder_name;
}

// Sets the counters. Gives what is in doubt about them.
std::string CountSteps(const std::vector<Save>& saves, Manifest& schema) {
  const bool has_adam = std::any_of(saves.begin(), saves.end(), [&](const Save& save) {
    const std::string folder = save.folder + "/" + schema.name;
    return IsDirectory(folder) && (Exists(folder + "/LazyAdam_momentum") ||
                                   Exists(folder + "/LazyAdamByAddress_momentum"));
  });
  if (!has_adam) return "";
  const AdamSteps found = ReadAdamSteps(saves[0].prefix, schema.name);
  if (found.steps) schema.counters["LazyAdam_steps"] = *found.steps;
  return found.doubt;
}

std::optional<SsdFolders> FindSsd(const Save& save, const std::string& table, const Hints& hints) {
  std::vector<std::vector<std::string>> places = {hints.ssd_directories};
  if (!save.prefix.empty()) {
    // Rec SDK's default is the working directory, in which the model's directory usually is.
    const std::string model = IsRemote(save.folder)
                                  ? save.folder + "/.."
                                  : std::filesystem::absolute(save.folder).parent_path().string();
    places.insert(places.end(), {{"."}, {model + "/.."}, {model}});
  }
  for (const std::vector<std::string>& directories : places) {
    if (SsdFolders found(directories, table); !found.empty()) return found;
  }
  return std::nullopt;
}

// Puts the slots in the order that a record on SSD has. False if that is not known.
bool OrderSlots(Columns& columns, const std::vector<std::string>& order) {
  std::vector<std::string>& slots = columns.slots;
  if (!std::is_permutation(slots.begin(), slots.end(), order.begin(), order.end()) ||
      std::all_of(slots.begin(), slots.end(), IsBuiltInSlot)) {
    return slots.size() < 2 || std::all_of(slots.begin(), slots.end(), IsBuiltInSlot);
  }
  for (Part& part : columns.parts) {
    const std::vector<std::string> field_files = part.field_files;
    for (size_t i = 0; i < order.size(); ++i) {
      part.field_files[1 + i] =
          field_files[1 + std::find(slots.begin(), slots.end(), order[i]) - slots.begin()];
    }
  }
  slots = order;
  return true;
}

// The folder of the tables of `prefix`, if that is a checkpoint of Rec SDK's and not one of ours.
std::optional<std::string> ForeignFolder(const std::string& prefix) {
  const std::string local = PlainPath(prefix);
  for (const auto& [name, tensor] : ListTensors(Disk(), local).entries) {
    if (tensor.type == kUint8Tensor && name.find(':') != std::string::npos) return std::nullopt;
  }
  return FolderOf(local);
}

}  // namespace

SavedTable::SavedTable(const std::string& given, const std::string& name, const Hints& hints)
    : folder(given) {
  const std::vector<Save> saves = SavesUnder(folder);
  may_have_ssd = !Exists(folder + "/mx-rec-export.json");
  if (may_have_ssd) ssd = FindSsd(saves[0], name, hints);
  std::vector<Columns> all;
  for (const Save& save : saves) {
    const std::string path = save.folder + "/" + name;
    if (!HoldsTable(save.folder, name)) Damaged(path, "is missing, and '", folder, "' needs it");
    if (!OrderSlots(all.emplace_back(OpenColumns(path, hints.slots, hints.row_wise_slots)),
                    hints.slots) &&
        ssd) {
      Fail(Code::kFailedPrecondition, "'", path,
           "' has slots of an optimizer of your own, whose "
           "order in the rows on SSD the files do not say. Restore it with the Saver of a model "
           "whose slots have those names.");
    }
    skipped.insert(skipped.end(), all.back().skipped.begin(), all.back().skipped.end());
    if (Exists(path + "/history_record")) folders_with_history.push_back(path);
    const std::vector<Thresholds> of_ranks = ReadThresholds(path);
    if (!thresholds && !of_ranks.empty()) thresholds = of_ranks[0];
    if (ssd && of_ranks.size() > ssd->ranks()) ssd->RejectMissingRank(ssd->ranks());
  }
  keys_in_base = all.back().keys;

  // A save with no key may have no slots, and no dim.
  const auto has_keys = [](const Columns& columns) { return columns.keys != 0; };
  const auto found = std::find_if(all.begin(), all.end(), has_keys);
  const Columns& model = found == all.end() ? all.back() : *found;
  schema.name = name;
  schema.dim = model.dim != 0 ? model.dim : hints.dim;
  if (schema.dim == 0) {
    Fail(Code::kFailedPrecondition, "'", model.folder,
         "' has no rows, and no slice.attribute to "
         "give their dim. Leave that table out.");
  }
  for (const std::string& slot : model.slots) schema.slots.push_back(SlotName(slot));
  for (const std::string& slot : model.row_wise_slots) schema.row_wise_slots.insert(SlotName(slot));
  if (schema.record_bytes() > kMaxRecordBytes) Damaged(model.folder, "has too many slots");
  schema.has_history = !folders_with_history.empty();
  doubt = CountSteps(saves, schema);

  for (size_t i = 0; i < saves.size(); ++i) {
    if (has_keys(all[i])) {
      if (all[i].dim != model.dim || all[i].slots != model.slots ||
          all[i].row_wise_slots != model.row_wise_slots) {
        Damaged(all[i].folder, "has another dim or other slots than '", model.folder, "'");
      }
      all[i].parts[0].is_copy = true;
      parts.insert(parts.end(), all[i].parts.begin(), all[i].parts.end());
    }
    if (!ssd) continue;
    for (Part& part : ssd->PartsOf(saves[i], schema.record_bytes()))
      parts.push_back(std::move(part));
  }
}

uint64_t SavedTable::Records() const {
  uint64_t records = 0;
  for (const Part& part : parts) records += part.count;
  return records;
}

TableState SavedTable::State() const {
  TableState state;
  if (!thresholds) return state;
  if (thresholds->access > 0) state["access_threshold"] = thresholds->access;
  if (thresholds->access > 1) state["hidden_below"] = thresholds->access;
  if (thresholds->is_counting == 0) state["counting_stopped"] = 1;
  return state;
}

std::string EntryOf(const std::string& prefix, const std::string& table) {
  if (HasTensor(Disk(), PlainPath(prefix), table + ":0").value_or(false)) return "";
  const std::optional<std::string> folder = ForeignFolder(prefix);
  if (!folder) return "";
  const std::vector<Save> saves = SavesUnder(*folder);
  const auto holds_it = [&](const Save& save) { return IsDirectory(save.folder + "/" + table); };
  if (std::none_of(saves.begin(), saves.end(), holds_it)) return "";
  Manifest entry;
  entry.name = table;
  entry.is_of_rec_sdk = true;
  CountSteps(saves, entry);
  return entry.Text();
}

}  // namespace mxrec::checkpoint::rec_sdk
