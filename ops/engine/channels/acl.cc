#include "engine/channels/acl.h"

#include <dlfcn.h>

#include <map>
#include <mutex>

#include "engine/base/error.h"
#include "engine/base/fork.h"

namespace mxrec::channels {
namespace {

// The last is the driver's, which only shared memory needs.
const char* const kCannLibraries[] = {"libascendcl.so", "libacl_tdt_channel.so",
                                      "libascend_hal.so"};

struct LoadedAcls {
  std::mutex mutex;
  std::vector<std::string> chosen;
  std::map<std::vector<std::string>, const Acl*> loaded;
};

}  // namespace

void Acl::Use(const std::vector<std::string>& libraries) {
  LoadedAcls& all = OnePerProcess<LoadedAcls>();
  std::lock_guard lock(all.mutex);
  all.chosen = libraries;
}

const Acl& Acl::Get() {
  LoadedAcls& all = OnePerProcess<LoadedAcls>();
  std::lock_guard lock(all.mutex);
  const Acl*& acl = all.loaded[all.chosen];
  if (acl == nullptr) {
    acl = new Acl(all.chosen.empty() ? std::vector<std::string>(std::begin(kCannLibraries),
                                                                std::end(kCannLibraries))
                                     : all.chosen);
  }
  return *acl;
}

bool Acl::IsInstalled() {
  LoadedAcls& all = OnePerProcess<LoadedAcls>();
  std::lock_guard lock(all.mutex);
  return !all.chosen.empty() || dlopen(kCannLibraries[0], RTLD_LAZY) != nullptr;
}

Acl::Acl(const std::vector<std::string>& libraries) {
  for (const std::string& name : libraries) {
    if (void* library = dlopen(name.c_str(), RTLD_LAZY)) {
      libraries_.push_back(library);
    } else {
      failures_ += std::string(" ") + dlerror() + ".";
    }
  }
#define MXREC_FIND(name, ...) name = Find<__VA_ARGS__>(#name);
  MXREC_ACL_FUNCTIONS(MXREC_FIND)
#undef MXREC_FIND
  // The plug-in may have come first.
  const int status = aclInit(nullptr);
  if (status != kRepeatedInit) Check(status, "aclInit", "this process");
}

void* Acl::Symbol(const char* name) const {
  for (void* library : libraries_) {
    if (void* function = dlsym(library, name)) return function;
  }
  Fail(Code::kFailedPrecondition, "Cannot find CANN's ", name, ".", failures_,
       " Source CANN's set_env.sh, or pass init(swap='in_step').");
}

void Acl::SetDevice(int32_t device) const {
  thread_local std::pair<const Acl*, int32_t> current;
  if (current == std::pair(this, device)) return;
  Check(aclrtSetDevice(device), "aclrtSetDevice", "device " + std::to_string(device));
  current = {this, device};
}

void Acl::Check(int status, const char* function, const std::string& subject) {
  if (status != 0) {
    Fail(Code::kInternal, function, " failed for ", subject, ", with ACL's error ", status,
         ". CANN's log has the cause, and `mx-rec doctor` checks the card.");
  }
}

}  // namespace mxrec::channels
