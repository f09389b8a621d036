#pragma once

#include <memory>
#include <optional>
#include <vector>

#include "engine/checkpoint/folder.h"
#include "engine/checkpoint/manifest.h"

namespace mxrec::checkpoint {

// Attached to a table: the files that held its contents when its marks were last cleared, by any
// Saver or by a restore. Whether TensorFlow went on to complete that checkpoint does not matter.
struct Chain {
  std::optional<Folder> folder;
  std::vector<Segment> segments;
};

}  // namespace mxrec::checkpoint
