#pragma once

#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "engine/checkpoint/segment.h"
#include "engine/table/key_index.h"
#include "engine/table/table.h"

namespace mxrec::checkpoint {

// A save has three steps. Each rank writes its shard. One commits them all, which gives the
// manifest that TensorFlow stores. Only that makes the files part of a checkpoint, so a save that
// stops earlier leaves whatever was at `prefix` whole. Then FinishSave tidies up.

// Writes this rank's keys, or those that have changed, holding the table's lock meanwhile.
// Returns the shard's description, which is empty for a replica other than rank 0's.
std::string WriteShard(Table& table, const std::string& prefix);

// `shards` is every rank's description, joined in any order. `counters` is as for ParseCounters.
// Throws unless each shard is there once, and its files can be seen from here.
std::string CommitShards(const std::string& prefix, std::string_view shards,
                         std::string_view counters, FileSystem* file_system = nullptr);

// Removes the files at `prefix` that `manifests` do not list, and the orphans beside it. The
// checkpoint is whole by now, so trouble with the disk is only a warning.
void FinishSave(const std::string& prefix, const std::vector<std::string>& manifests,
                FileSystem* file_system = nullptr);

// The absolute prefix of the last save of a table that this process finished.
std::optional<std::string> LastSavedPrefix();

// The entry of a table whose rows are not saved.
std::string UnsavedManifest(const std::string& name, int dim);

// The manifest of `options`' table, with no shard yet.
Manifest LayoutOf(const TableOptions& options);

// Writes a table of one shard from data that is in no live table. Keeps an index of the keys.
class TableWriter {
 public:
  // `layout` gives the name, dim, slots and counters.
  TableWriter(const Folder& folder, Manifest layout, std::optional<uint64_t> seed);

  size_t record_floats() const { return manifest_.record_floats(); }
  // kNoKey and a repeated key are errors. After any error the writer refuses every call.
  void AddRecords(const Key* keys, const float* records, size_t n);
  void AddHistory(const KeyHistory* entries, size_t n);
  // Returns the manifest. The file stays locked while the writer lives.
  std::string Close();
  // Removes a file that is not closed.
  void Abandon() { writer_.reset(); }

 private:
  std::unique_ptr<SegmentWriter> TakeWriter();
  void Claim(KeyIndex& seen, Key key) const;

  Manifest manifest_;
  Shard shard_;
  KeyIndex with_record_;
  KeyIndex with_history_;
  std::unique_ptr<SegmentWriter> writer_;
  std::unique_ptr<File> lock_;
};

}  // namespace mxrec::checkpoint
