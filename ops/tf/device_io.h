// The inputs and outputs of the host's ops for a cache on a device.

#pragma once

#include <algorithm>
#include <vector>

#include "engine/device/device_cache.h"
#include "engine/device/padding.h"
#include "engine/table/clock.h"
#include "tf/kernel.h"

namespace mxrec::tf {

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
