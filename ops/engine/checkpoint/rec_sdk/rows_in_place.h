#pragma once

#include "engine/checkpoint/conversion.h"
#include "engine/checkpoint/rec_sdk/reader.h"

namespace mxrec::checkpoint::rec_sdk {

// As FileRows. Rows on SSD may be in thousands of files, so it keeps only some of them open.
class RowsInPlace final : public Rows {
 public:
  RowsInPlace(Reader& reader, DType dtype, uint64_t seed, int64_t hidden_below);

  size_t size() const override { return index_.size(); }
  uint64_t seed() const override { return seed_; }

  void Read(const Key* keys, size_t n, std::byte* weights, bool* found) override;
  void ScanRecords(Selection selection, const RecordSink& sink) override;

 private:
  // One part's rows. A key's location is its record's number among those of all the extents.
  struct Extent {
    uint64_t first;
    std::string path;
    uint64_t start;  // The offset of the first row.
    uint64_t stride;
  };

  void ReadRow(Location location, std::byte* row);

  RowConverter converter_;
  uint64_t seed_;
  KeyIndex index_;
  std::vector<Extent> extents_;
  std::map<const Extent*, std::unique_ptr<File>> open_;
};

}  // namespace mxrec::checkpoint::rec_sdk
