#include "engine/base/remote.h"

#include <atomic>

#include "engine/base/error.h"

namespace mxrec {
namespace {

std::atomic<Remote*> installed_remote{nullptr};

}  // namespace

bool IsRemote(std::string_view path) {
  const size_t scheme = path.find("://");
  return scheme != std::string_view::npos && path.find('/') > scheme;
}

void Remote::Install(Remote* remote) { installed_remote = remote; }

bool Remote::IsInstalled() { return installed_remote != nullptr; }

Remote& Remote::For(const std::string& path) {
  if (Remote* const remote = installed_remote) return *remote;
  Fail(Code::kFailedPrecondition, "Tables reach '", path,
       "' only in a running Python program that has imported mx_rec. Elsewhere, copy the "
       "checkpoint to a local directory together with its .sparse folder, or freeze the model.");
}

}  // namespace mxrec
