#pragma once

#include <memory>
#include <string>
#include <vector>

#include "engine/checkpoint/reader.h"
#include "engine/checkpoint/tensor_index.h"

namespace mxrec::checkpoint {

// Streams a dense variable and its slots out of a TensorFlow checkpoint, as a table's records. A
// row's key is its number. It holds one block at a time, however the variable was partitioned, and
// checks TensorFlow's checksums.
class VariableReader {
 public:
  // `entry` has `variable`. A slot that the checkpoint lacks, or has in the other shape, is left
  // out of `manifest()`.
  VariableReader(const std::string& prefix, const Manifest& entry, const TableConfig& config);
  ~VariableReader();

  const Manifest& manifest() const { return manifest_; }
  int64_t clock() const { return kNoTime; }

  // As TableReader::Next. A record that the table would make by itself has the key kNoKey too.
  const Block* Next();
  [[noreturn]] void RejectRepeatedKey() const;

 private:
  class TensorStream;

  Manifest manifest_;
  Partition partition_;
  std::vector<TensorStream> fields_;
  std::vector<std::byte> initial_record_;  // Empty unless it is the same for every key.
  uint64_t done_ = 0;
  std::vector<std::byte> values_;
  Block block_;
};

}  // namespace mxrec::checkpoint
