#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "engine/checkpoint/folder.h"
#include "engine/checkpoint/manifest.h"

namespace mxrec::checkpoint {

// The files behind a table's contents.
struct Lineage {
  std::string restored_from;  // The prefix, as it was given. Empty if it was initialized.
  // What held the contents when their dirty bits were last cleared, by any Saver or by a restore.
  // Whether TensorFlow went on to complete that checkpoint does not matter.
  std::optional<Folder> folder;
  std::vector<Segment> segments;
  // The file that it wrote last, and its lock. FinishSave closes it, or else the next save does.
  std::shared_ptr<std::unique_ptr<File>> locked_file;
  // This rank's share of the RowsId that was saved or restored last, which holds until a row
  // changes.
  std::optional<uint64_t> rows_id;
};

}  // namespace mxrec::checkpoint
