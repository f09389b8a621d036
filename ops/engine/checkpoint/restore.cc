#include "engine/checkpoint/restore.h"

#include <algorithm>

#include "engine/base/error.h"
#include "engine/checkpoint/file_rows.h"
#include "engine/checkpoint/save.h"
#include "engine/checkpoint/tensor_index.h"
#include "engine/checkpoint/warning.h"

namespace mxrec::checkpoint {
namespace {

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

Manifest ManifestFor(const TableOptions& options, const std::string& prefix,
                     std::string_view text) {
  Manifest manifest = ParseManifest(text, prefix);
  if (manifest.shard_count != 0 && manifest.dim != options.dim) {
    Fail(Code::kFailedPrecondition, "Table '", options.name, "' has dim ", options.dim, ", and '",
         manifest.name, "' in checkpoint '", prefix, "' has dim ", manifest.dim,
         ". Create the table with that dim, or give it a new name and start it afresh.");
  }
  return manifest;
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

void Fill(RowStore& store, TableReader& reader, SlotMap slots) {
  const int64_t clock = reader.clock();
  store.LoadHistory(nullptr, 0, clock);
  while (const Block* block = reader.Next()) {
    if (block->kind == BlockKind::kHistory) {
      store.LoadHistory(block->history.data(), block->history.size(), clock);
      continue;
    }
    const std::vector<Key>& keys = block->keys;
    const size_t wanted = keys.size() - std::count(keys.begin(), keys.end(), kNoKey);
    const float* records = slots.Apply(block->records.data(), keys.size());
    if (store.Load(keys.data(), records, keys.size()) != wanted) reader.RejectRepeatedKey();
  }
}

}  // namespace

StagedRestore::StagedRestore(std::shared_ptr<Table> table, const std::string& prefix,
                             std::string_view text, Contents contents)
    : table_(std::move(table)) {
  const TableOptions& options = table_->options();
  const Manifest manifest = ManifestFor(options, prefix, text);
  if (manifest.shard_count == 0) {
    rows_ = std::make_unique<RowStore>(options, options.initializer.seed);
    if (contents == Contents::kEverything) {
      warning_ = "Table '" + options.name + "' starts empty: it had is_save=False when '" + prefix +
                 "' was saved.";
    }
    return;
  }
  const Folder folder(prefix, options.file_system);
  const Share share = Share::Of(options);
  const std::vector<Shard> shards = share.Among(manifest);
  const uint64_t keys = KeysIn(shards);
  const bool stays_in_files =
      options.read_only &&
      (keys > static_cast<uint64_t>(std::min(options.cache_rows, options.capacity())) ||
       options.max_ram_bytes != kOff || options.ssd_rows > 0);
  if (!stays_in_files && manifest.shard_count % share.ranks == 0 &&
      keys > static_cast<uint64_t>(options.capacity())) {
    Fail(Code::kResourceExhausted, "Table '", options.name, "' has a capacity of ",
         options.capacity(), share.ranks > 1 ? " on this rank" : "", ", and checkpoint '", prefix,
         "' has ", keys, " keys for it. Raise its vocabulary sizes, or call ",
         "init(use_dynamic_expansion=True).");
  }

  TableReader reader(folder, manifest, share,
                     options.read_only ? Caching::kBuffered : Caching::kDirect);
  const bool takes_seed = contents == Contents::kEverything && reader.seed();
  const uint64_t seed = takes_seed ? *reader.seed() : options.initializer.seed;
  if (stays_in_files) {
    rows_ = std::make_unique<FileRows>(reader, seed);
    return;
  }
  auto store = std::make_unique<RowStore>(options, seed);
  Fill(*store, reader, SlotMap(manifest, options, contents));
  store->FinishLoad({});
  store->MarkSaved();
  rows_ = std::move(store);

  const Manifest layout = LayoutOf(options);
  if (contents == Contents::kEverything && manifest.HasLayoutOf(layout)) {
    chain_ = {folder, shards[0].segments};
  }
  if (contents != Contents::kRowsAndHistory && !options.read_only && keys != 0) {
    warning_ = SlotWarning(manifest, layout, prefix);
  }
}

void StagedRestore::Install() {
  if (!rows_) Fail(Code::kFailedPrecondition, "A restore cannot be installed twice.");
  Table::Locked locked(*table_);
  locked.Replace(std::move(rows_));
  locked.attached<Chain>() = std::move(chain_);
  if (!warning_.empty()) Warn(warning_);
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
