// The host's kernel of rma_swap_multi_tables.

#pragma once

#include "engine/channels/shared_queue.h"

namespace mxrec::channels {

// A table's weights and slots on the device: matrices of one shape.
struct SwappedTables {
  std::vector<float*> tables;
  int64_t rows = 0;
  int64_t width = 0;
};

struct RowList {
  const int64_t* rows = nullptr;
  int64_t size = 0;
};

// Puts the records of `out` on `swap_out`, and then takes those of `in` from `swap_in`. Each queue
// gets or gives one message, even for no rows. After an error no table has changed.
void SwapTables(const SwappedTables& tables, RowList in, SharedQueue& swap_in, RowList out,
                SharedQueue& swap_out, Timeout timeout);

}  // namespace mxrec::channels
