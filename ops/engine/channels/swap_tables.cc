#include "engine/channels/swap_tables.h"

namespace mxrec::channels {
namespace {

void CheckSwapRows(RowList list, int64_t rows, const char* input) {
  for (int64_t i = 0; i < list.size; ++i) {
    if (list.rows[i] < 0 || list.rows[i] >= rows) {
      Fail(Code::kInvalidArgument, input, " has row ", list.rows[i], ", and the tables have ", rows,
           " rows.");
    }
  }
}

}  // namespace

void SwapTables(const SwappedTables& tables, RowList in, SharedQueue& swap_in, RowList out,
                SharedQueue& swap_out, Timeout timeout) {
  CheckSwapRows(in, tables.rows, "swap_in_index");
  CheckSwapRows(out, tables.rows, "swap_out_index");
  const int64_t width = tables.width, record = width * tables.tables.size();
  const auto gather = [&](float* to) {
    for (int64_t i = 0; i < out.size; ++i) {
      for (const float* table : tables.tables) {
        to = std::copy_n(table + out.rows[i] * width, width, to);
      }
    }
  };
  const auto scatter = [&](const float* from, int64_t rows, int64_t floats) {
    if (rows != in.size || (rows != 0 && floats != record)) {
      Fail(Code::kInvalidArgument, "A swap takes in ", in.size, " records of ", record,
           " floats, and the next message in shared memory has ", rows, " of ", floats, ".");
    }
    for (int64_t i = 0; i < rows; ++i) {
      for (float* table : tables.tables) {
        std::copy_n(from, width, table + in.rows[i] * width);
        from += width;
      }
    }
  };
  const bool has_put = swap_out.Put(out.size, record, timeout, gather);
  if (!has_put || !swap_in.Take(SharedQueue::Side::kDevice, timeout, scatter)) {
    Fail(Code::kDeadlineExceeded, "A swap waited ", timeout.count() / 1000.0, " s for the host to ",
         has_put ? "put its records in" : "take earlier records from",
         " shared memory. The host's side has stalled, or is not running.");
  }
}

}  // namespace mxrec::channels
