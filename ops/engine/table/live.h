#pragma once

#include <cstdint>
#include <vector>

#include "engine/base/pages.h"
#include "engine/table/table.h"

// Operations on a table between its steps. Each holds the table's lock throughout.
//
// The cached records of a cache on a device must have a copy on the host, with no swap pending.
// That cache is never written from here. Those that change the table end its current batch, and
// drop the gradients that it has accumulated for their keys.

namespace mxrec {

struct Assignment {
  const Key* keys;  // Distinct, but for kNoKey. Those that another rank owns are passed over.
  std::vector<int64_t> keys_shape;
  const float* rows;
  std::vector<int64_t> rows_shape;  // That of the keys, and then the table's dim.
  bool cache_on_host;
  PackedStrings strings{};  // For a table that keeps them.
};

// Gives the keys these rows, whatever their counts. Slots stay, or start afresh for a new key.
// 16-bit rows are rounded to the nearest.
// Bad arguments and a lack of room change nothing. Returns how many keys are new.
size_t AssignRows(Table& table, const Assignment& assignment);
// Throws if AssignRows would refuse it.
void CheckAssignment(Table& table, const Assignment& assignment);

// Drops these keys with their records and history. Returns how many had a row.
size_t RemoveKeys(Table& table, const Key* keys, size_t n);

struct ExportedRows {
  size_t size = 0;
  Pages keys;       // Ascending.
  Pages rows;       // [size, dim]
  Strings strings;  // One for each key, if the table keeps them.
};
// Every key that a read would find.
ExportedRows ExportRows(Table& table);

// The shape of the results of SearchRows. Throws if the arguments do not fit the table.
std::vector<int64_t> SearchShape(const TableConfig& config, std::vector<int64_t> queries_shape,
                                 int64_t k);
// See TopK. It covers every key that a read would find. `scores` and `keys` are [n, k].
// Returns the keys' strings, if the table keeps them.
Strings SearchRows(Table& table, const float* queries, size_t n, size_t k, float* scores,
                   Key* keys);

}  // namespace mxrec
