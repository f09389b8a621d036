#pragma once

#include <functional>
#include <optional>
#include <vector>

#include "engine/checkpoint/segment.h"
#include "engine/table/config.h"
#include "engine/table/key_index.h"

namespace mxrec::checkpoint {

// The keys that one of several ranks owns.
struct Partition {
  uint32_t rank = 0;
  uint32_t ranks = 1;

  static Partition Of(const TableConfig& config);
  bool Owns(Key key) const { return ranks == 1 || OwnerOf(key, ranks) == rank; }
  // The shards that can hold some of these keys.
  std::vector<Shard> Among(const Manifest& manifest) const;
};

// Streams what a table held when it was saved: shard by shard, and newest file first.
// Beyond fixed buffers it keeps about 22 bytes for each entry of one shard's increments.
class TableReader {
 public:
  TableReader(Folder folder, Manifest manifest, Partition partition, Caching caching);

  const std::string& prefix() const { return folder_.prefix(); }
  const Manifest& manifest() const { return manifest_; }
  // Of the shards that it reads.
  std::optional<uint64_t> seed() const { return shards_.empty() ? std::nullopt : shards_[0].seed; }
  int64_t clock() const;
  uint64_t bytes_read() const { return finished_bytes_ + (segment_ ? segment_->position() : 0); }

  // Makes it read only the increments that follow `earlier`. Call it before Next. False, with no
  // effect, unless the table's files begin with all of those.
  bool SkipFilesOf(const Manifest& earlier);
  // After that, the keys that the increments read so far remove. Some may have come back.
  const std::vector<Key>& removed() const { return removed_; }

  // The next block of records or history, or null at the end. It is valid until the next call.
  // Entries of other ranks, and those that a newer file replaces or removes, have the key kNoKey.
  const Block* Next();
  // The file of the last block.
  const std::shared_ptr<File>& file() const { return segment_->file(); }
  [[noreturn]] void RejectRepeatedKey() const;

 private:
  // The keys that newer files have settled.
  struct Settled {
    KeyIndex records;
    KeyIndex history;
  };

  bool OpenNextSegment();
  void FinishSegment();
  bool IsLive(Key key, KeyIndex Settled::* kind);
  void Filter();

  Folder folder_;
  Manifest manifest_;
  Partition partition_;
  Caching caching_;
  std::vector<Shard> shards_;
  size_t shard_ = 0;
  size_t opened_ = 0;  // Of this shard's segments.
  uint64_t live_ = 0;  // Its records so far.
  uint64_t finished_bytes_ = 0;
  std::optional<SegmentReader> segment_;
  std::optional<Settled> settled_;
  std::vector<Key> removals_;  // They apply to older files only.
  Block block_;
  bool skips_files_ = false;
  std::vector<Key> removed_;
};

// Reads every byte, as a restore would. `progress` gets each count of bytes.
void Verify(const Folder& folder, const Manifest& manifest,
            const std::function<void(uint64_t)>& progress);

}  // namespace mxrec::checkpoint
