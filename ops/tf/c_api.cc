#include "tf/c_api.h"

#include <dlfcn.h>
#include <link.h>

#include <cstring>
#include <string>
#include <vector>

namespace mxrec::tf {
namespace {

std::vector<void*> TensorFlowLibraries() {
  std::vector<std::string> paths;
  dl_iterate_phdr(
      [](dl_phdr_info* info, size_t, void* found) {
        if (std::strstr(info->dlpi_name, "tensorflow") != nullptr) {
          static_cast<std::vector<std::string>*>(found)->emplace_back(info->dlpi_name);
        }
        return 0;
      },
      &paths);
  std::vector<void*> libraries;
  for (const std::string& path : paths) {
    if (void* library = dlopen(path.c_str(), RTLD_LAZY | RTLD_NOLOAD)) libraries.push_back(library);
  }
  libraries.push_back(RTLD_DEFAULT);
  return libraries;
}

CApi Load() {
  CApi api;
  const std::vector<void*> libraries = TensorFlowLibraries();
  const auto find = [&](const char* name) -> void* {
    for (void* library : libraries) {
      if (void* function = dlsym(library, name)) return function;
    }
    api.missing = name;
    return nullptr;
  };
#define MXREC_FIND(name, ...) api.name = reinterpret_cast<decltype(api.name)>(find("TF_" #name));
  MXREC_TF_FUNCTIONS(MXREC_FIND)
#undef MXREC_FIND
  return api;
}

}  // namespace

const CApi& Api() {
  static const CApi api = Load();
  return api;
}

}  // namespace mxrec::tf
