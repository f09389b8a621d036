#pragma once

#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "engine/base/file.h"

namespace mxrec::checkpoint {

// Whether the TensorFlow checkpoint at `prefix` has a tensor of this name, which no op can tell
// without failing the step. Gives nothing if `<prefix>.index` is missing or is not understood: then
// it is for TensorFlow to say what is wrong with it.
std::optional<bool> HasTensor(FileSystem& system, const std::string& prefix, std::string_view name);

// The same, given the bytes of that file.
std::optional<bool> IndexLists(std::string_view index, std::string_view name);

constexpr uint64_t kFloatTensor = 1, kInt32Tensor = 3, kUint8Tensor = 4, kInt64Tensor = 9;

struct TensorList {
  struct Entry {
    uint64_t type = 0;
    uint64_t shard = 0;
    uint64_t offset = 0;
    uint64_t bytes = 0;
    uint64_t checksum = 0;
    std::vector<uint64_t> shape{};
  };

  std::string prefix;
  uint64_t shards = 0;
  std::map<std::string, Entry> entries;
};

// Empty where HasTensor gives nothing.
TensorList ListTensors(FileSystem& system, const std::string& prefix);

// What a listed tensor was saved in, by first row: itself, or its partitions. Empty if it was split
// along another axis.
std::map<uint64_t, TensorList::Entry> PartsOf(const TensorList& tensors, const std::string& name);

// The file that holds an entry's bytes.
std::string DataPath(const TensorList& tensors, const TensorList::Entry& entry);
// Throws kDataLoss unless `crc` is the Crc32c that the entry's bytes were saved with.
void CheckTensor(const TensorList::Entry& entry, uint32_t crc, const std::string& path,
                 const std::string& name);

// The number of data files that go with these bytes of `path`, an index.
uint64_t DataFileCount(std::string_view index, const std::string& path);
// That index with other values for some of its uint8 vectors. They are to lie end to end, in the
// order of their names, from `offset` in data file number `shard`.
std::string WithByteVectors(std::string_view index, const std::string& path,
                            const std::map<std::string, std::string>& values, uint64_t shard,
                            uint64_t offset);

// Nothing unless the tensor is one float32 or one integer. A damaged one is kDataLoss.
std::optional<double> ReadScalar(FileSystem& system, const TensorList& tensors,
                                 const std::string& name);

}  // namespace mxrec::checkpoint
