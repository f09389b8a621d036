// The shapes in which rows and records go to a device.

#pragma once

#include <cstdint>

#include "engine/base/error.h"
#include "engine/table/config.h"

namespace mxrec {

// A `size` is one of these, or else the exact length.
constexpr int64_t kUnpadded = -1;
constexpr int64_t kPowerOfTwo = -2;

inline int64_t PaddedLength(const TableConfig& config, size_t keys, int64_t size) {
  const auto n = static_cast<int64_t>(keys);
  if (size == kUnpadded) return n;
  if (size == kPowerOfTwo) {
    int64_t length = 1;
    while (length < n) length *= 2;
    return length;
  }
  if (n <= size) return size;
  Fail(Code::kInvalidArgument, "A batch has ", n, " distinct keys for table '", config.name,
       "', and its static shapes have room for ", size,
       ". Raise send_count, so that the lookups of this batch add up to at least ", n,
       ", or call init(use_dynamic=True).");
}

// What padding writes to the spare row. With zeros there, Adagrad would divide 0 by 0.
constexpr float kSpareValue = 1;

inline int32_t SpareRow(const TableConfig& config) {
  return static_cast<int32_t>(config.cache_rows);
}

inline int64_t WordsOf(const TableConfig& config, const FieldIndices& fields) {
  return static_cast<int64_t>(config.layout.BytesOf(fields) / sizeof(float));
}

inline size_t RecordFloats(const TableConfig& config) {
  return config.layout.record_bytes() / sizeof(float);
}

}  // namespace mxrec
