#include "engine/checkpoint/save.h"

#include <algorithm>
#include <mutex>

#include "engine/base/error.h"
#include "engine/base/remote.h"
#include "engine/base/warning.h"
#include "engine/base/weak_registry.h"
#include "engine/checkpoint/lineage.h"
#include "engine/checkpoint/reader.h"
#include "engine/checkpoint/settings.h"

namespace mxrec::checkpoint {
namespace {

// By their paths, since FinishSave has no table to ask.
auto& locked_files = *new WeakRegistry<std::unique_ptr<File>, std::string>;

struct LastSave {
  ForkSafeMutex mutex;
  std::optional<std::string> prefix;
};
auto& last_save = *new LastSave;

// A chain ends at its set length, or once its increments outweigh its full save.
bool CanGrow(const std::vector<Segment>& chain, int64_t max_increments) {
  if (chain.empty() || static_cast<int64_t>(chain.size()) > max_increments) return false;
  uint64_t increment_bytes = 0;
  for (size_t i = 1; i < chain.size(); ++i) increment_bytes += chain[i].bytes;
  return increment_bytes < chain[0].bytes;
}

// The segments that the next one builds on, now also in `folder`; none if it must be a full save.
std::vector<Segment> AdoptChain(const Lineage& lineage, const Folder& folder,
                                const Manifest& schema, int64_t max_increments) {
  // Remotely each save copies the chain, with a few requests for each file.
  constexpr int64_t kMostRemoteIncrements = 20;
  if (IsRemote(folder.path())) max_increments = std::min(max_increments, kMostRemoteIncrements);
  if (!CanGrow(lineage.segments, max_increments)) return {};
  for (const Segment& segment : lineage.segments) {
    if (!folder.Adopt(*lineage.folder, schema.FileName(segment), segment.bytes)) return {};
  }
  return lineage.segments;
}

}  // namespace

Manifest SchemaOf(const TableConfig& config) {
  Manifest schema;
  schema.name = config.name;
  schema.dim = config.dim();
  schema.dtype = config.layout.weights().dtype;
  for (const Slot& slot : config.layout.slots()) {
    schema.slots.push_back(slot.name);
    if (slot.row_wise) schema.row_wise_slots.insert(slot.name);
  }
  schema.has_history = config.keeps_history();
  schema.has_strings = config.keep_strings;
  schema.shard_count = Partition::Of(config).ranks;
  return schema;
}

std::string WriteShard(Table& table, const std::string& prefix, bool in_full) {
  const TableConfig& config = table.config();
  const Folder folder(prefix, config.file_system);
  NoteSaveInto(folder);
  Table::Locked locked(table, Access::kKeepsRows);
  Rows& rows = locked.rows();
  if (config.replicated && config.rank != 0) {
    locked.MarkSaved();
    return "";
  }
  Manifest part = SchemaOf(config);
  RowStore* store = locked.store_if_writable();
  if (store == nullptr) {
    part.slots.clear();
    part.row_wise_slots.clear();
    part.has_history = false;
  }
  Lineage& lineage = MadeIfNull(locked.layers().lineage);

  SegmentWriter writer(folder, part);
  Shard& shard = part.shards.emplace_back(
      Shard{Partition::Of(config).rank, rows.size(), rows.clock(), rows.seed(), {}, rows.state()});
  if (store != nullptr && !in_full) {
    shard.segments = AdoptChain(lineage, folder, part, config.max_increments);
  }
  const Selection selection = shard.segments.empty() ? Selection::kAll : Selection::kChanged;
  rows.ScanRecords(selection, [&](const Key* keys, const std::byte* records, size_t n) {
    const Strings strings = part.has_strings ? rows.StringsOf(keys, n) : Strings();
    writer.AddRecords(keys, records, n, &strings);
  });
  rows.ScanHistory(selection,
                   [&](const KeyHistory* entries, size_t n) { writer.AddHistory(entries, n); });
  if (selection == Selection::kChanged) {
    writer.AddRemovals(store->removed_keys().data(), store->removed_keys().size());
  }
  const auto file = std::make_shared<std::unique_ptr<File>>();
  shard.segments.push_back(writer.Close(file.get()));
  // Under a raised threshold, counts decide which rows are served, and they change apart from rows.
  const bool hides_rows = ValueIn(shard.state, "hidden_below", 0) > 0;
  if (lineage.rows_id && (store == nullptr || !(store->is_touched() || hides_rows))) {
    shard.SetRowsId(*lineage.rows_id);
  }

  std::string description = part.Text();
  locked_files.Put((*file)->path(), file);
  lineage = {lineage.restored_from, folder, shard.segments, file, std::nullopt};
  if (!hides_rows) lineage.rows_id = shard.RowsId();
  locked.MarkSaved();
  return description;
}

std::string CommitShards(const std::string& prefix, std::string_view shards,
                         std::string_view counters, FileSystem* file_system) {
  const Folder folder(prefix, file_system);
  const std::vector<Manifest> parts = ParseParts(shards, prefix);
  if (parts.empty())
    Fail(Code::kFailedPrecondition, "No rank wrote a shard of '", prefix,
         "'. Check that every rank is running.");
  Manifest manifest = parts[0];
  manifest.counters = ParseCounters(counters, prefix);
  manifest.shards.clear();
  for (const Manifest& part : parts) {
    if (!part.HasSchemaOf(manifest)) {
      Fail(Code::kFailedPrecondition,
           "The ranks disagree on the name, dim, dtype, slots, strings or thresholds of ",
           "table '", manifest.name, "', so '", prefix, "' is not saved. Build one model on all.");
    }
    manifest.shards.insert(manifest.shards.end(), part.shards.begin(), part.shards.end());
  }
  std::sort(manifest.shards.begin(), manifest.shards.end(),
            [](const Shard& a, const Shard& b) { return a.number < b.number; });
  for (uint32_t i = 0; i < manifest.shard_count || i < manifest.shards.size(); ++i) {
    if (i >= manifest.shards.size() || manifest.shards[i].number != i) {
      Fail(Code::kFailedPrecondition, "Table '", manifest.name, "' needs one shard from each of ",
           manifest.shard_count, " ranks, and ", manifest.shards.size(), " came, so '", prefix,
           "' is not saved. Check that every rank is running.");
    }
    const std::string path = folder.PathOf(manifest.FileName(manifest.shards[i].segments.back()));
    if (folder.system().TypeOf(path) != FileType::kRegular) {
      Fail(Code::kFailedPrecondition, "Rank ", i, "'s shard of table '", manifest.name,
           "' is not at '", path, "'. Save to one path on a file system that all the ranks share.");
    }
  }
  return manifest.Text();
}

void FinishSave(const std::string& prefix, const std::vector<std::string>& manifests,
                FileSystem* file_system) {
  std::vector<Manifest> tables;
  for (const std::string& text : manifests) tables.push_back(ParseManifest(text, prefix));
  const auto is_saved = [](const Manifest& table) { return table.shard_count != 0; };
  if (std::none_of(tables.begin(), tables.end(), is_saved)) return;

  const Folder folder(prefix, file_system);
  {
    std::lock_guard lock(last_save.mutex);
    last_save.prefix = folder.AbsolutePrefix();
  }
  std::set<std::string> listed;
  for (const Manifest& table : tables) {
    for (const Shard& shard : table.shards) {
      for (const Segment& segment : shard.segments) listed.insert(table.FileName(segment));
    }
  }
  for (const std::string& name : listed) {
    if (const auto file = locked_files.Take(folder.PathOf(name))) file->reset();
  }
  try {
    folder.MakeMarker();
  } catch (const Error& error) {
    Warn("Checkpoint '", prefix, "' is saved, but Rec SDK's programs will not find it. ",
         error.what());
  }
  for (const bool is_own : {true, false}) {
    try {
      is_own ? folder.RemoveAllBut(listed) : folder.CollectOrphans();
    } catch (const Error& error) {
      if (error.code() == Code::kNotFound) continue;  // Another rank was first.
      Warn("Checkpoint '", prefix, "' is saved, but older files are left. ", error.what());
    }
  }
}

std::optional<std::string> LastSavedPrefix() {
  std::lock_guard lock(last_save.mutex);
  return last_save.prefix;
}

std::string UnsavedManifest(const std::string& name, int dim) {
  Manifest manifest;
  manifest.name = name;
  manifest.dim = dim;
  return manifest.Text();
}

}  // namespace mxrec::checkpoint
