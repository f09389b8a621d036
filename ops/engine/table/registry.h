// The calls by id that TableResource replaces, for the callers that have yet to move to it.

#pragma once

#include "engine/base/weak_registry.h"
#include "engine/table/resource.h"

namespace mxrec {

using KeptTable = TableResource::Kept;

// Called with Python's lock, but for StopKeeping, so it has one of its own.
inline void SetKeeper(uint64_t id, std::shared_ptr<TableResource> resource) {
  static auto& mutex = *new ForkSafeMutex;
  static auto& keepers = *new std::map<uint64_t, std::shared_ptr<TableResource>>;
  std::lock_guard lock(mutex);
  keepers[id].swap(resource);
}

inline void KeepTables(uint64_t id) {
  const auto resource = TableResource::Find(id);
  if (resource) resource->KeepTables();
  SetKeeper(id, resource);
}

inline std::vector<KeptTable> KeptTables(uint64_t id) {
  const auto resource = TableResource::Find(id);
  return resource ? resource->kept() : std::vector<KeptTable>();
}

inline void DropKept(uint64_t id, size_t session) {
  if (const auto resource = TableResource::Find(id)) resource->DropKept(session);
}

inline void StopKeeping(uint64_t id) { SetKeeper(id, nullptr); }

}  // namespace mxrec
