#include "engine/checkpoint/restore.h"

#include <algorithm>

#include "engine/base/error.h"
#include "engine/base/warning.h"
#include "engine/checkpoint/file_rows.h"
#include "engine/checkpoint/rec_sdk/rows_in_place.h"
#include "engine/checkpoint/save.h"
#include "engine/checkpoint/tensor_index.h"

namespace mxrec::checkpoint {
namespace {

// Attached to a table.
struct Origin {
  std::string prefix;
};

// Lays saved records out for a table that may have other slots.
class SlotMap {
 public:
  SlotMap(const Manifest& saved, const TableOptions& options, Contents contents)
      : saved_floats_(saved.record_floats()), options_(options) {
    is_identity_ = saved.slots.size() == options.slots.size();
    for (const SlotOptions& slot : options.slots) {
      const auto match = std::find(saved.slots.begin(), saved.slots.end(), slot.name);
      const bool is_taken = match != saved.slots.end() && contents != Contents::kRowsAndHistory;
      sources_.push_back(is_taken ? 1 + (match - saved.slots.begin()) : kFresh);
      is_identity_ &= sources_.back() == sources_.size();
    }
  }

  // Valid until the next call.
  const float* Apply(const float* records, size_t n) {
    if (is_identity_) return records;
    const size_t dim = options_.dim;
    buffer_.resize(n * options_.record_floats());
    float* out = buffer_.data();
    for (const float* record = records; n-- > 0; record += saved_floats_) {
      out = std::copy_n(record, dim, out);
      for (size_t i = 0; i < sources_.size(); ++i) {
        out = sources_[i] == kFresh ? std::fill_n(out, dim, options_.slots[i].initial_value)
                                    : std::copy_n(record + sources_[i] * dim, dim, out);
      }
    }
    return buffer_.data();
  }

 private:
  static constexpr size_t kFresh = 0;

  size_t saved_floats_;
  const TableOptions& options_;
  std::vector<size_t> sources_;  // For each of the table's slots, its plane in a saved record.
  bool is_identity_;
  std::vector<float> buffer_;
};

void CheckDim(const TableOptions& options, const Manifest& saved, const std::string& prefix) {
  if (saved.dim == options.dim) return;
  Fail(Code::kFailedPrecondition, "Table '", options.name, "' has dim ", options.dim, ", and '",
       saved.name, "' in checkpoint '", prefix, "' has dim ", saved.dim,
       ". Create the table with that dim, or give it a new name and start it afresh.");
}

// For files that do not say what their keys are. One fingerprint in 2**23 is as small as most ids.
template <typename Reader>
void CheckFingerprints(const TableOptions& options, Reader reader, const std::string& prefix) {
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
  Fail(Code::kFailedPrecondition, "Table '", options.name, "' has string keys, and '",
       reader.manifest().name, "' in checkpoint '", prefix, "' has integer keys such as ", *example,
       ", so no key would find its row. Create the table with key_dtype=tf.int64, or give it a new "
       "name and start it afresh.");
}

bool StaysInFiles(const TableOptions& options, uint64_t keys, int64_t hidden_below) {
  return options.read_only &&
         (keys > static_cast<uint64_t>(std::min(options.cache_rows, options.capacity())) ||
          options.max_ram_bytes != kOff || options.ssd_rows > 0 || hidden_below > 0);
}

uint64_t KeysIn(const std::vector<Shard>& shards) {
  uint64_t keys = 0;
  for (const Shard& shard : shards) keys += shard.keys;
  return keys;
}

// Those of `names` that `others` lacks.
std::string ListMissing(const std::vector<std::string>& names,
                        const std::vector<std::string>& others) {
  std::string list;
  for (const std::string& name : names) {
    if (std::count(others.begin(), others.end(), name) != 0) continue;
    list += (list.empty() ? "" : ", ") + name;
  }
  return list;
}

std::string SlotWarning(const Manifest& saved, const Manifest& layout, const std::string& prefix) {
  const std::string fresh = ListMissing(layout.slots, saved.slots);
  const std::string dropped = ListMissing(saved.slots, layout.slots);
  if (fresh.empty() && dropped.empty()) return "";
  return "Table '" + layout.name + "' has another optimizer than in checkpoint '" + prefix +
         "'. Its rows are restored." +
         (fresh.empty() ? "" : " These slots start afresh: " + fresh + ".") +
         (dropped.empty() ? "" : " These saved slots are left out: " + dropped + ".");
}

// `states` are for a restore. A warm start has none.
template <typename Reader>
std::unique_ptr<RowStore> Load(const TableOptions& options, uint64_t seed, Reader& reader,
                               Contents contents, std::vector<TableState> states) {
  auto store = std::make_unique<RowStore>(options, seed);
  SlotMap slots(reader.manifest(), options, contents);
  const int64_t clock = reader.clock();
  store->LoadHistory(nullptr, 0, clock);
  while (const Block* block = reader.Next()) {
    if (block->kind == BlockKind::kHistory) {
      store->LoadHistory(block->history.data(), block->history.size(), clock);
      continue;
    }
    const std::vector<Key>& keys = block->keys;
    const size_t wanted = keys.size() - std::count(keys.begin(), keys.end(), kNoKey);
    const float* records = slots.Apply(block->records.data(), keys.size());
    if (store->Load(keys.data(), records, keys.size()) != wanted) reader.RejectRepeatedKey();
  }
  if (contents != Contents::kEverything) states.clear();
  store->FinishLoad(states);
  store->MarkSaved();
  return store;
}

// A table with an SSD tier expects Rec SDK's files for it, unless the checkpoint is from a model
// with more DDR, which may have had no such tier.
std::string CheckSsd(const TableOptions& options, const rec_sdk::SavedTable& saved) {
  if (options.ssd_rows == 0 || saved.ssd || !saved.may_have_ssd) return "";
  const std::string missing = "Table '" + options.name +
                              "' has an SSD tier, and no ssd_sparse_model_rank_0/" +
                              saved.layout.name + " holds its rows for '" + saved.folder +
                              "', at its ssd_data_path or in the working directory.";
  const uint64_t ddr_rows = options.ddr_rows * Share::Of(options).ranks;
  if (saved.keys_in_base > ddr_rows) return missing + " It is taken to have had none.";
  Fail(Code::kDataLoss, missing,
       " Give the ssd_data_path that Rec SDK had. If that model had no SSD "
       "tier, convert its checkpoint with `mx-rec checkpoint import`.");
}

std::string ThresholdWarning(const TableOptions& options, const rec_sdk::SavedTable& saved) {
  if (!saved.thresholds) return "";
  const auto [access, eviction, is_counting] = *saved.thresholds;
  std::string differing;
  const bool takes_access = options.rec_sdk_admission && options.access_threshold != kOff;
  if (!takes_access && access > 0 && access != options.access_threshold) {
    differing += " Its access_threshold was " + std::to_string(access) + ".";
  }
  if (!takes_access && is_counting == 0) differing += " It had stopped counting.";
  if (std::max<int64_t>(eviction, 0) != std::max<int64_t>(options.eviction_threshold, 0)) {
    differing += " Its eviction_threshold was " + std::to_string(eviction) + ".";
  }
  if (differing.empty()) return "";
  return "Table '" + options.name +
         "' keeps the thresholds that the program gives it, and had others "
         "in '" +
         saved.folder + "'." + differing;
}

}  // namespace

StagedRestore::StagedRestore(std::shared_ptr<Table> table, const std::string& prefix,
                             std::string_view text, Contents contents)
    : table_(std::move(table)), prefix_(prefix) {
  const TableOptions& options = table_->options();
  const Manifest manifest = ParseManifest(text, prefix);
  if (manifest.is_of_rec_sdk) {
    ReadRecSdk(prefix, manifest, contents);
  } else if (manifest.shard_count != 0) {
    Read(prefix, manifest, contents);
  } else {
    rows_ = std::make_unique<RowStore>(options, options.initializer.seed);
    if (contents == Contents::kEverything) {
      warnings_ = {"Table '" + options.name + "' starts empty: it had is_save=False when '" +
                   prefix + "' was saved."};
    }
  }
}

void StagedRestore::Read(const std::string& prefix, const Manifest& manifest, Contents contents) {
  const TableOptions& options = table_->options();
  CheckDim(options, manifest, prefix);
  const Folder folder(prefix, options.file_system);
  const Share share = Share::Of(options);
  const std::vector<Shard> shards = share.Among(manifest);
  const uint64_t keys = KeysIn(shards);
  const int64_t hidden_below = ValueIn(manifest.State(), "hidden_below", 0);
  const bool stays_in_files = StaysInFiles(options, keys, hidden_below);
  if (!stays_in_files && manifest.shard_count % share.ranks == 0 &&
      keys > static_cast<uint64_t>(options.capacity())) {
    Fail(Code::kResourceExhausted, "Table '", options.name, "' has a capacity of ",
         options.capacity(), share.ranks > 1 ? " on this rank" : "", ", and checkpoint '", prefix,
         "' has ", keys, " keys for it. Raise its vocabulary sizes, or call ",
         "init(use_dynamic_expansion=True).");
  }
  if (manifest.key_type == KeyType::kString) {
    CheckFingerprints(options, TableReader(folder, manifest, {}, Caching::kBuffered), prefix);
  }

  TableReader reader(folder, manifest, share,
                     options.read_only ? Caching::kBuffered : Caching::kDirect);
  const bool takes_seed = contents == Contents::kEverything && reader.seed();
  const uint64_t seed = takes_seed ? *reader.seed() : options.initializer.seed;
  if (stays_in_files) {
    rows_ = std::make_unique<FileRows>(reader, seed, hidden_below);
    return;
  }
  std::vector<TableState> states;
  for (const Shard& shard : shards) states.push_back(shard.state);
  rows_ = Load(options, seed, reader, contents, std::move(states));

  const Manifest layout = LayoutOf(options);
  if (contents == Contents::kEverything && manifest.HasLayoutOf(layout)) {
    chain_ = {folder, shards[0].segments};
  }
  if (contents != Contents::kRowsAndHistory && !options.read_only && keys != 0) {
    warnings_ = {SlotWarning(manifest, layout, prefix)};
  }
}

void StagedRestore::ReadRecSdk(const std::string& prefix, const Manifest& entry,
                               Contents contents) {
  const TableOptions& options = table_->options();
  const Manifest layout = LayoutOf(options);
  const std::optional<std::string> folder = rec_sdk::FolderOf(LocalPath(prefix));
  if (!folder) {
    Fail(Code::kDataLoss, "Rec SDK's checkpoint '", prefix,
         "' has lost its folder of tables. Bring "
         "it back, or use another checkpoint.");
  }
  const rec_sdk::SavedTable saved(*folder, entry.name,
                                  {options.ssd_directories, layout.slots, options.dim});
  CheckDim(options, saved.layout, prefix);
  warnings_ = {CheckSsd(options, saved)};
  if (entry.key_type == KeyType::kString) {
    CheckFingerprints(options, rec_sdk::Reader(saved, {}, false), prefix);
  }
  const uint64_t seed = options.initializer.seed;
  const int64_t hidden_below =
      options.rec_sdk_admission ? ValueIn(saved.State(), "hidden_below", 0) : 0;
  if (StaysInFiles(options, saved.Records(), hidden_below)) {
    rec_sdk::Reader reader(saved, Share::Of(options), hidden_below > 0);
    rows_ = std::make_unique<rec_sdk::RowsInPlace>(reader, seed, hidden_below);
    return;
  }
  rec_sdk::Reader reader(saved, Share::Of(options), options.keeps_history());
  rows_ = Load(options, seed, reader, contents, {saved.State()});
  if (options.read_only) return;
  if (contents == Contents::kEverything) warnings_.push_back(ThresholdWarning(options, saved));
  if (contents != Contents::kRowsAndHistory && saved.Records() != 0) {
    warnings_.push_back(SlotWarning(saved.layout, layout, prefix));
    if (ListMissing({"LazyAdam_momentum"}, layout.slots).empty()) warnings_.push_back(saved.doubt);
  }
}

void StagedRestore::Install() {
  if (!rows_) Fail(Code::kFailedPrecondition, "A restore cannot be installed twice.");
  Table::Locked locked(*table_);
  locked.Replace(std::move(rows_));
  locked.attached<Chain>() = std::move(chain_);
  locked.attached<Origin>().prefix = prefix_;
  for (const std::string& warning : warnings_) {
    if (!warning.empty()) Warn(warning);
  }
}

std::string RestoredFrom(Table& table) { return Table::Locked(table).attached<Origin>().prefix; }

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
