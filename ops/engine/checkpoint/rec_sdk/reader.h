#pragma once

#include "engine/checkpoint/reader.h"
#include "engine/checkpoint/rec_sdk/saved_table.h"

namespace mxrec::checkpoint::rec_sdk {

// Streams a table as TableReader does: its records, and then its history.
// Beyond fixed buffers it keeps about 22 bytes for each key of its partition that an older file
// could hold again.
class Reader {
 public:
  Reader(SavedTable table, Partition partition, bool with_history);

  const SavedTable& table() const { return table_; }
  const Manifest& manifest() const { return table_.schema; }
  int64_t clock() const;

  // The next block, or null at the end. It is valid until the next call. Entries of other ranks,
  // and those that a newer file replaces, have the key kNoKey.
  const Block* Next();
  // The same for one kind. The history can be read only after the records.
  const Block* NextRecords();
  const Block* NextHistory();
  // For the last block of records: its part's number, and each record's number in its files.
  size_t part() const { return part_; }
  const std::vector<uint64_t>& record_numbers() const { return record_numbers_; }
  [[noreturn]] void RejectRepeatedKey() const;

 private:
  void ReadColumns(const Part& part, size_t n);
  void ReadSsd(const Part& part, size_t n);
  void Filter();

  SavedTable table_;
  Partition partition_;
  std::vector<HistoryPart> histories_;
  // Parts among which no key repeats are a group. Every group but the last is noted in `seen_`.
  std::vector<Location> groups_;
  KeyIndex seen_;
  size_t part_ = 0;
  size_t history_ = 0;
  uint64_t done_ = 0;  // Entries of the current part.
  Block block_;
  std::vector<uint64_t> record_numbers_;
};

}  // namespace mxrec::checkpoint::rec_sdk
