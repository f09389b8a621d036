#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "engine/checkpoint/folder.h"

// What the program has asked of this process's saves and restores. No graph stores it.
namespace mxrec::checkpoint {

// Restores take this step of the series that they are given, until the process saves into its
// directory: from then on the latest checkpoint descends from that step.
void SetStepToRestore(std::optional<int64_t> step);
std::string PrefixToRestore(const std::string& prefix);
void NoteSaveInto(const Folder& folder);

// While it is set, no save is an increment.
void SetSavesInFull(bool in_full);
bool SavesInFull();

}  // namespace mxrec::checkpoint
