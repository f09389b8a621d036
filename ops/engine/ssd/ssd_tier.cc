#include "engine/ssd/ssd_tier.h"

#include "engine/base/error.h"

namespace mxrec {

std::unique_ptr<SsdTier> SsdTier::Open(const TableOptions& options, KeyIndex*, DdrTier*) {
  Fail(Code::kFailedPrecondition, "Table '", options.name,
       "' asks for SSD, which this build lacks.");
}

}  // namespace mxrec
