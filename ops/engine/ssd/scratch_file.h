#pragma once

#include <memory>
#include <string>

#include "engine/base/file.h"

namespace mxrec {

// Makes `directory` if it is missing, checks that files can be made in it, and removes the scratch
// files there whose process has died. It touches nothing else.
void PrepareScratchDirectory(FileSystem& system, const std::string& directory);

// A new file for direct I/O, with `label` in a name that no other has. It is locked while it lives,
// and removed with its last reference or when the process exits.
std::shared_ptr<File> CreateScratchFile(FileSystem& system, const std::string& directory,
                                        const std::string& label);

}  // namespace mxrec
