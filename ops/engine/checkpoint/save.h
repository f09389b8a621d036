#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "engine/checkpoint/segment.h"
#include "engine/table/table.h"

namespace mxrec::checkpoint {

// A save has three steps. Each rank writes its shard. One commits them all, which gives the
// manifest that TensorFlow stores. Only that makes the files part of a checkpoint, so a save that
// stops earlier leaves whatever was at `prefix` whole. Then FinishSave tidies up.

// Writes this rank's keys, or those that have changed, holding the table's lock meanwhile.
// Returns the shard's description, which is empty for a replica other than rank 0's.
std::string WriteShard(Table& table, const std::string& prefix, bool in_full = false);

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

// The manifest of this table, with no shard yet.
Manifest SchemaOf(const TableConfig& config);

}  // namespace mxrec::checkpoint
