#pragma once

#include <strings.h>

#include <cstdio>
#include <cstdlib>
#include <sstream>

namespace mxrec {

// To stderr, since an exported graph restores with no Python around it. Obeys MXREC_LOG_LEVEL.
template <typename... Parts>
void Warn(const Parts&... parts) {
  const char* level = std::getenv("MXREC_LOG_LEVEL");
  if (level != nullptr && (strcasecmp(level, "ERROR") == 0 || strcasecmp(level, "CRITICAL") == 0)) {
    return;
  }
  std::ostringstream message;
  (message << ... << parts);
  std::fprintf(stderr, "[mx_rec WARNING] %s\n", message.str().c_str());
}

}  // namespace mxrec
