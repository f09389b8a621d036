#pragma once

#include <algorithm>
#include <memory>
#include <optional>
#include <string>

#include "engine/checkpoint/conversion.h"
#include "engine/table/key_index.h"

namespace mxrec::checkpoint {

// Writes a table of one shard from data that is in no live table. Keeps an index of the keys.
class TableWriter {
 public:
  // `schema` gives the name, dim, dtype, key type, slots and counters.
  TableWriter(const Folder& folder, Manifest schema, std::optional<uint64_t> seed,
              TableState state = {});

  // Of a record as AddRecords takes it, which is with float32 weights.
  size_t record_bytes() const { return converter_->bytes_in(); }
  // kNoKey, a repeated key and a value that the dtype cannot hold are errors. After any error the
  // writer refuses every call.
  void AddRecords(const Key* keys, const std::byte* records, size_t n,
                  const Strings* strings = nullptr);
  void AddHistory(const KeyHistory* entries, size_t n);
  // Moves the clock on from the latest stamp.
  void AdvanceClock(int64_t time) { shard_.clock = std::max(shard_.clock, time); }
  // Returns the manifest. The file stays locked while the writer lives.
  std::string Close();
  // Removes a file that is not closed.
  void Abandon() { writer_.reset(); }

 private:
  std::unique_ptr<SegmentWriter> TakeWriter();
  void Claim(KeyIndex& seen, Key key) const;

  Manifest manifest_;
  std::optional<RecordConverter> converter_;
  Shard shard_;
  KeyIndex with_record_;
  KeyIndex with_history_;
  std::unique_ptr<SegmentWriter> writer_;
  std::unique_ptr<File> lock_;
};

}  // namespace mxrec::checkpoint
