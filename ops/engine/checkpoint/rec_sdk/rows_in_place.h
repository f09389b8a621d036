#pragma once

#include "engine/checkpoint/rec_sdk/reader.h"

namespace mxrec::checkpoint::rec_sdk {

// As FileRows. Rows on SSD may be in thousands of files, so it keeps only some of them open.
class RowsInPlace final : public Rows {
 public:
  RowsInPlace(Reader& reader, uint64_t seed, int64_t hidden_below);

  size_t size() const override { return index_.size(); }
  uint64_t seed() const override { return seed_; }
  int64_t clock() const override { return kNoTime; }

  void Read(const Key* keys, size_t n, float* values, bool* found) override;
  void ScanRecords(Selection selection, const RecordSink& sink) override;
  void ScanHistory(Selection, const HistorySink&) override {}

 private:
  // One part's rows. A key's location is its record's number among those of all the extents.
  struct Extent {
    uint64_t first;
    std::string path;
    uint64_t start;  // The offset of the first row.
    uint64_t stride;
  };

  void ReadRow(Location location, float* row);

  size_t dim_;
  uint64_t seed_;
  KeyIndex index_;
  std::vector<Extent> extents_;
  std::map<const Extent*, std::unique_ptr<File>> open_;
};

}  // namespace mxrec::checkpoint::rec_sdk
