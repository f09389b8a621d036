#pragma once

#include <memory>
#include <vector>

#include "engine/checkpoint/conversion.h"
#include "engine/checkpoint/reader.h"

namespace mxrec::checkpoint {

// Whether a raised threshold hides this key's row. A row that came with no count stays in sight.
inline bool IsHidden(const KeyHistory& entry, int64_t hidden_below) {
  return entry.key != kNoKey && entry.count > 0 && entry.count < hidden_below;
}

// A saved table, read in place. It checks every file once, and then holds an index and the open
// files, so it outlives their deletion. Its scans give rows with no slots, and no history.
class FileRows final : public Rows {
 public:
  // Read and the scans give weights of type `dtype`, which must be able to hold them all.
  FileRows(TableReader& reader, DType dtype, uint64_t seed, int64_t hidden_below = 0);

  size_t size() const override { return index_.size(); }
  uint64_t seed() const override { return seed_; }

  void Read(const Key* keys, size_t n, std::byte* weights, bool* found) override;
  // As Read, with each record as it was saved. May run on several threads at once.
  void ReadRecords(const Key* keys, size_t n, std::byte* records, bool* found) const;
  // May run on several threads at once too.
  Strings StringsOf(const Key* keys, size_t n) override;
  void ScanRecords(Selection selection, const RecordSink& sink) override;

 private:
  // A block of records. A key's location is its record's number among those of all the extents.
  struct Extent {
    Location first;
    uint32_t count;
    uint32_t live;      // The records that the index points to.
    uint32_t checksum;  // Of its records, so that a scan never passes on later damage.
    uint64_t offset;    // Of its records, which its keys precede.
    std::shared_ptr<File> file;
    uint32_t string_bytes;  // They follow the records and their own ends.
    uint32_t strings_checksum;
  };

  size_t ExtentOf(Location location) const;
  void Index(const TableReader& reader, const Block& block);
  void Copy(const Key* keys, size_t n, size_t bytes, std::byte* out, bool* found) const;

  Strings ReadStrings(const Extent& extent) const;
  std::string ReadString(const Extent& extent, size_t index) const;

  bool has_strings_;
  RowConverter converter_;
  size_t record_bytes_;
  uint64_t seed_;
  KeyIndex index_;
  std::vector<Extent> extents_;
};

}  // namespace mxrec::checkpoint
