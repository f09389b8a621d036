#include "engine/checkpoint/restore.h"

#include <algorithm>

#include "engine/base/error.h"
#include "engine/base/warning.h"
#include "engine/checkpoint/conversion.h"
#include "engine/checkpoint/file_rows.h"
#include "engine/checkpoint/rec_sdk/rows_in_place.h"
#include "engine/checkpoint/save.h"
#include "engine/checkpoint/tensor_index.h"
#include "engine/checkpoint/variable_reader.h"

namespace mxrec::checkpoint {
namespace {

void CheckDim(const TableConfig& config, const Manifest& saved, const std::string& prefix) {
  if (saved.dim == config.dim()) return;
  Fail(Code::kFailedPrecondition, "Table '", config.name, "' has dim ", config.dim(), ", and '",
       saved.name, "' in checkpoint '", prefix, "' has dim ", saved.dim,
       ". Create the table with that dim, or give it a new name and start it afresh.");
}

// For files that do not say what their keys are. One fingerprint in 2**23 is as small as most ids.
template <typename Reader>
void CheckFingerprints(const TableConfig& config, Reader reader, const std::string& prefix) {
  constexpr Key kSmall = Key{1} << 40;
  std::optional<Key> example;
  for (const Block* block; !example && (block = reader.Next()) != nullptr;) {
    if (block->kind != BlockKind::kRecords) continue;
    for (const Key key : block->keys) {
      if (key > kSmall || key < -kSmall) return;
      if (key != kNoKey) example = key;
    }
  }
  if (!example) return;
  Fail(Code::kFailedPrecondition, "Table '", config.name, "' has string keys, and '",
       reader.manifest().name, "' in checkpoint '", prefix, "' has integer keys such as ", *example,
       ", so no key would find its row. Create the table with key_dtype=tf.int64, or give it a new "
       "name and start it afresh.");
}

bool StaysInFiles(const TableConfig& config, uint64_t keys, int64_t hidden_below) {
  return config.read_only &&
         (keys > static_cast<uint64_t>(std::min(config.first_cache_rows(), config.capacity())) ||
          config.max_ram_bytes != kOff || config.ssd_rows > 0 || hidden_below > 0);
}

uint64_t KeysIn(const std::vector<Shard>& shards) {
  uint64_t keys = 0;
  for (const Shard& shard : shards) keys += shard.keys;
  return keys;
}

// The slots of `layout` that `other` lacks, or has in another shape.
std::string ListMissing(const RecordLayout& layout, const RecordLayout& other) {
  std::string list;
  for (size_t f = 1; f < layout.size(); ++f) {
    if (FindSlot(other, layout[f]) != 0) continue;
    list += (list.empty() ? "" : ", ") + layout[f].name;
    if (layout.slots()[f - 1].row_wise) list += " (row-wise)";
  }
  return list;
}

std::string SlotWarning(const Manifest& saved, const Manifest& schema, const std::string& prefix) {
  const std::string fresh = ListMissing(schema.Layout(), saved.Layout());
  const std::string dropped = ListMissing(saved.Layout(), schema.Layout());
  if (fresh.empty() && dropped.empty()) return "";
  return "Table '" + schema.name + "' has another optimizer than in checkpoint '" + prefix +
         "'. Its rows are restored." +
         (fresh.empty() ? "" : " These slots start afresh: " + fresh + ".") +
         (dropped.empty() ? "" : " These saved slots are left out: " + dropped + ".");
}

std::string RoundingWarning(const TableConfig& config, const Manifest& saved,
                            const std::string& prefix) {
  const DType dtype = config.layout.weights().dtype;
  if (IsExact(saved.dtype, dtype)) return "";
  return "Table '" + config.name + "' stores " + std::string(NameOf(dtype)) + ", so the " +
         std::string(NameOf(saved.dtype)) + " rows of checkpoint '" + prefix +
         "' are rounded to nearest.";
}

std::string StringsWarning(const TableConfig& config, const std::string& prefix) {
  if (config.keep_strings) {
    return "Table '" + config.name + "' keeps strings, and checkpoint '" + prefix +
           "' has none. A key's string is empty until the key is trained again.";
  }
  return "Table '" + config.name + "' leaves out the strings that it has in checkpoint '" + prefix +
         "', and its next checkpoints will lack them. To keep them, pass keep_strings=True.";
}

// A manifest does not say what a new key's slots start with. The values here are Keras's defaults,
// which spares most optimizers a copy of the records when they claim the slots.
const TableConfig& ConfigFor(Table& table, const Manifest& saved, Contents contents) {
  const TableConfig& config = table.config();
  if (!config.takes_saved_slots || config.read_only) return config;
  if (contents == Contents::kRowsAndHistory) return table.ConfigWith({});
  std::vector<Slot> slots;
  for (const std::string& name : saved.slots) {
    const bool row_wise = saved.row_wise_slots.count(name) != 0;
    float value = name == "Adagrad_accumulator" ? 0.1 + 1e-7 : name == "ftrl_accum" ? 0.1 : 0;
    for (const Slot& own : config.layout.slots()) {
      if (own.name == name && own.row_wise == row_wise) value = own.initial_value;
    }
    slots.push_back({name, value, row_wise});
  }
  return table.ConfigWith(slots);
}

// `states` are for a restore. A warm start has none.
template <typename Reader>
std::unique_ptr<RowStore> Load(const TableConfig& config, uint64_t seed, Reader& reader,
                               const std::string& prefix, Contents contents,
                               std::vector<TableState> states) {
  auto store = std::make_unique<RowStore>(config, seed);
  RecordConverter converter(reader.manifest().Layout(), config.layout,
                            TableIn(reader.manifest().name, prefix),
                            contents != Contents::kRowsAndHistory);
  const int64_t clock = reader.clock();
  store->LoadHistory(nullptr, 0, clock);
  while (const Block* block = reader.Next()) {
    if (block->kind == BlockKind::kHistory) {
      store->LoadHistory(block->history.data(), block->history.size(), clock);
      continue;
    }
    const std::vector<Key>& keys = block->keys;
    const size_t wanted = keys.size() - std::count(keys.begin(), keys.end(), kNoKey);
    const std::byte* records = converter.Apply(keys.data(), block->records.data(), keys.size());
    if (store->Load(keys.data(), records, keys.size()) != wanted) reader.RejectRepeatedKey();
    store->KeepStrings(keys.data(), block->strings);
  }
  const bool counted_steps = std::any_of(states.begin(), states.end(), [](const TableState& state) {
    return ValueIn(state, "clock_counts_steps", 0) != 0;
  });
  if (contents != Contents::kEverything) states.clear();
  store->FinishLoad(states);
  store->MarkSaved();
  // The files lack these changes, so the next increment must have them.
  if (counted_steps && config.eviction_threshold != kOff) store->ForgetStamps();
  store->MakeRoomFor(nullptr, 0);
  return store;
}

// A table with an SSD tier expects Rec SDK's files for it, unless the checkpoint is from a model
// with more DDR, which may have had no such tier.
std::string CheckSsd(const TableConfig& config, const rec_sdk::SavedTable& saved) {
  if (config.ssd_rows == 0 || saved.ssd || !saved.may_have_ssd) return "";
  const std::string missing = "Table '" + config.name +
                              "' has an SSD tier, and no ssd_sparse_model_rank_0/" +
                              saved.schema.name + " holds its rows for '" + saved.folder +
                              "', at its ssd_data_path or in the working directory.";
  const uint64_t ddr_rows = config.ddr_rows * Partition::Of(config).ranks;
  if (saved.keys_in_base > ddr_rows) return missing + " It is taken to have had none.";
  Fail(Code::kDataLoss, missing,
       " Give the ssd_data_path that Rec SDK had. If that model had no SSD "
       "tier, convert its checkpoint with `mx-rec checkpoint import`.");
}

std::string ThresholdWarning(const TableConfig& config, const rec_sdk::SavedTable& saved) {
  if (!saved.thresholds) return "";
  const auto [access, eviction, is_counting] = *saved.thresholds;
  std::string differing;
  const bool takes_access = config.rec_sdk_admission && config.access_threshold != kOff;
  if (!takes_access && access > 0 && access != config.access_threshold) {
    differing += " Its access_threshold was " + std::to_string(access) + ".";
  }
  if (!takes_access && is_counting == 0) differing += " It had stopped counting.";
  if (std::max<int64_t>(eviction, 0) != std::max<int64_t>(config.eviction_threshold, 0)) {
    differing += " Its eviction_threshold was " + std::to_string(eviction) + ".";
  }
  if (differing.empty()) return "";
  return "Table '" + config.name +
         "' keeps the thresholds that the program gives it, and had others "
         "in '" +
         saved.folder + "'." + differing;
}

}  // namespace

StagedRestore::StagedRestore(std::shared_ptr<Table> table, const std::string& prefix,
                             std::string_view text, Contents contents)
    : table_(std::move(table)) {
  lineage_->restored_from = prefix;
  const TableConfig& config = table_->config();
  const Manifest manifest = ParseManifest(text, prefix);
  if (manifest.is_of_rec_sdk) {
    ReadRecSdk(prefix, manifest, contents);
  } else if (manifest.variable) {
    ReadVariable(prefix, manifest, contents);
  } else if (manifest.shard_count != 0) {
    Read(prefix, manifest, contents);
  } else {
    rows_ = std::make_unique<RowStore>(config, config.initializer.seed);
    if (contents == Contents::kEverything) {
      warnings_ = {"Table '" + config.name + "' starts empty: it had is_save=False when '" +
                   prefix + "' was saved."};
    }
  }
}

void StagedRestore::Read(const std::string& prefix, const Manifest& manifest, Contents contents) {
  const TableConfig& config = ConfigFor(*table_, manifest, contents);
  CheckDim(config, manifest, prefix);
  const Folder folder(prefix, config.file_system);
  const Partition partition = Partition::Of(config);
  const std::vector<Shard> shards = partition.Among(manifest);
  const uint64_t keys = KeysIn(shards);
  const int64_t hidden_below = ValueIn(manifest.State(), "hidden_below", 0);
  const bool stays_in_files = StaysInFiles(config, keys, hidden_below);
  if (!stays_in_files && !config.evicts_when_full && manifest.shard_count % partition.ranks == 0 &&
      keys > static_cast<uint64_t>(config.capacity())) {
    Fail(Code::kResourceExhausted, "Table '", config.name, "' has a capacity of ",
         config.capacity(), partition.ranks > 1 ? " on this rank" : "", ", and checkpoint '",
         prefix, "' has ", keys, " keys for it. Raise its vocabulary sizes, or call ",
         "init(use_dynamic_expansion=True).");
  }
  if (manifest.key_type == KeyType::kString) {
    CheckFingerprints(config, TableReader(folder, manifest, {}, Caching::kBuffered), prefix);
  }

  const Caching streamed = config.read_only ? Caching::kBuffered : Caching::kDirect;
  TableReader reader(folder, manifest, partition, stays_in_files ? Caching::kRandom : streamed);
  const bool takes_seed = contents == Contents::kEverything && reader.seed();
  const uint64_t seed = takes_seed ? *reader.seed() : config.initializer.seed;
  const DType dtype = config.layout.weights().dtype;
  if (contents == Contents::kEverything && (stays_in_files || hidden_below == 0) &&
      IsExact(manifest.dtype, dtype)) {
    lineage_->rows_id = partition.rank == 0 ? manifest.RowsId() : 0;
  }
  if (keys != 0) warnings_.push_back(RoundingWarning(config, manifest, prefix));
  if (stays_in_files) {
    rows_ = std::make_unique<FileRows>(reader, dtype, seed, hidden_below);
    return;
  }
  std::vector<TableState> states;
  for (const Shard& shard : shards) states.push_back(shard.state);
  rows_ = Load(config, seed, reader, prefix, contents, std::move(states));

  const Manifest schema = SchemaOf(config);
  if (contents == Contents::kEverything && manifest.HasSchemaOf(schema)) {
    lineage_->folder = folder;
    lineage_->segments = shards[0].segments;
  }
  if (contents != Contents::kRowsAndHistory && !config.read_only && keys != 0) {
    warnings_.push_back(SlotWarning(manifest, schema, prefix));
  }
  if (!config.read_only && keys != 0 && manifest.has_strings != config.keep_strings) {
    warnings_.push_back(StringsWarning(config, prefix));
  }
  if (const int64_t evicted = static_cast<RowStore&>(*rows_).counters().evicted; evicted != 0) {
    warnings_.push_back("Table '" + config.name + "' has no room for all its keys in checkpoint '" +
                        prefix + "'. The " + std::to_string(evicted) + " coldest are evicted.");
  }
}

void StagedRestore::ReadRecSdk(const std::string& prefix, const Manifest& entry,
                               Contents contents) {
  const TableConfig& config = table_->config();
  const Manifest schema = SchemaOf(config);
  const std::optional<std::string> folder = rec_sdk::FolderOf(PlainPath(prefix));
  if (!folder) {
    Fail(Code::kDataLoss, "Rec SDK's checkpoint '", prefix,
         "' has lost its folder of tables. Bring "
         "it back, or use another checkpoint.");
  }
  const rec_sdk::SavedTable saved(
      *folder, entry.name,
      {config.ssd_directories, schema.slots, schema.row_wise_slots, config.dim()});
  CheckDim(config, saved.schema, prefix);
  warnings_ = {CheckSsd(config, saved)};
  if (saved.Records() != 0) warnings_.push_back(RoundingWarning(config, saved.schema, prefix));
  if (entry.key_type == KeyType::kString) {
    CheckFingerprints(config, rec_sdk::Reader(saved, {}, false), prefix);
  }
  const uint64_t seed = config.initializer.seed;
  const int64_t hidden_below =
      config.rec_sdk_admission ? ValueIn(saved.State(), "hidden_below", 0) : 0;
  if (StaysInFiles(config, saved.Records(), hidden_below)) {
    rec_sdk::Reader reader(saved, Partition::Of(config), hidden_below > 0);
    rows_ = std::make_unique<rec_sdk::RowsInPlace>(reader, schema.dtype, seed, hidden_below);
    return;
  }
  rec_sdk::Reader reader(saved, Partition::Of(config), config.keeps_history());
  rows_ = Load(config, seed, reader, prefix, contents, {saved.State()});
  if (config.read_only) return;
  if (contents == Contents::kEverything) warnings_.push_back(ThresholdWarning(config, saved));
  if (contents != Contents::kRowsAndHistory && saved.Records() != 0) {
    warnings_.push_back(SlotWarning(saved.schema, schema, prefix));
    if (std::count(schema.slots.begin(), schema.slots.end(), "LazyAdam_momentum") != 0) {
      warnings_.push_back(saved.doubt);
    }
  }
}

void StagedRestore::ReadVariable(const std::string& prefix, const Manifest& entry,
                                 Contents contents) {
  const TableConfig& config = ConfigFor(*table_, entry, contents);
  CheckDim(config, entry, prefix);
  VariableReader reader(prefix, entry, config);
  rows_ = Load(config, config.initializer.seed, reader, prefix, contents, {});
  warnings_ = {RoundingWarning(config, entry, prefix)};
  if (contents != Contents::kRowsAndHistory) {
    warnings_.push_back(SlotWarning(reader.manifest(), entry, prefix));
  }
}

void StagedRestore::Install() {
  if (!rows_) Fail(Code::kFailedPrecondition, "A restore cannot be installed twice.");
  const std::shared_lock gate(ReplacementGate());
  Table::Locked locked(*table_);
  locked.Replace(std::move(rows_));
  locked.layers().lineage = std::move(lineage_);
  for (const std::string& warning : warnings_) {
    if (!warning.empty()) Warn(warning);
  }
}

std::string RestoredFrom(Table& table) {
  return MadeIfNull(Table::Locked(table).layers().lineage).restored_from;
}

bool HasSaved(const std::string& prefix, const std::string& table, bool required) {
  const Folder folder(prefix, nullptr);
  const std::optional<bool> is_listed = HasTensor(folder.system(), folder.prefix(), table + ":0");
  if (is_listed ? *is_listed : folder.HasFileOf(table)) return true;
  if (!required && is_listed) return false;
  Fail(Code::kDataLoss, "Checkpoint '", prefix, "' has no rows of table '", table, "'. ",
       is_listed ? "" : "It may have lost its .index file or its .sparse folder. ",
       "If the table is new to the model, give it a warm start with "
       "mx_rec.saver.warm_start.WarmStartHook.");
}

}  // namespace mxrec::checkpoint
