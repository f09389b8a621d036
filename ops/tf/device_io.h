// The inputs and outputs of the host's ops for a cache on a device.

#pragma once

#include <algorithm>
#include <vector>

#include "engine/device/device_cache.h"
#include "engine/table/clock.h"
#include "tf/kernel.h"

namespace mxrec::tf {

// A `size` input is one of these, or else the exact length.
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

inline size_t RecordFloats(const TableConfig& config) {
  return config.layout.record_bytes() / sizeof(float);
}

// The fields that an input lists.
inline FieldIndices FieldsIn(const Tensor& fields, const TableConfig& config) {
  CheckIndices(fields.data<int32_t>(), fields.size(), config.layout.size(), "A field's index");
  return fields.copy<int32_t>();
}

inline void OutputRows(Context& context, int index, const std::vector<int32_t>& rows,
                       int64_t length, int32_t spare) {
  int32_t* out = context.output<int32_t>(index, {length});
  std::fill(std::copy(rows.begin(), rows.end(), out), out + length, spare);
}

template <typename T>
T* FilledOutput(Context& context, int index, int64_t length, T value) {
  T* out = context.output<T>(index, {length});
  std::fill_n(out, length, value);
  return out;
}

// The inputs from `first` on are the groups' sizes, and lists of their keys, counts and times.
// `lengths` gets the padded length of each. The caller says where their results go.
inline std::vector<DeviceFetch> TakeGroups(Context& context, const TableConfig& config, int first,
                                           std::vector<int64_t>* lengths) {
  const Tensor sizes = context.input(first++);
  const int count = (context.inputs() - first) / 3;
  sizes.ExpectSize(count, "the groups' sizes");
  std::vector<DeviceFetch> groups;
  for (int i = 0; i < count; ++i) {
    const Tensor keys = context.input(first + i), counts = context.input(first + count + i);
    const Tensor times = context.input(first + 2 * count + i);
    if (config.keeps_history()) counts.ExpectSize(keys.size(), "the keys' counts");
    const int64_t time = TimeOf(times.data<int64_t>(), times.size());
    lengths->push_back(PaddedLength(config, keys.size(), sizes.data<int64_t>()[i]));
    groups.push_back(
        {keys.data<Key>(), keys.size(), counts.data<int32_t>(), time, nullptr, nullptr});
  }
  return groups;
}

}  // namespace mxrec::tf
