#pragma once

#include <memory>
#include <vector>

#include "engine/checkpoint/folder.h"
#include "engine/checkpoint/manifest.h"
#include "engine/checkpoint/stream.h"

namespace mxrec::checkpoint {

// One file of a table: a header, then checksummed blocks. See docs/formats.md.

enum class BlockKind : uint32_t { kRecords = 1, kHistory = 2, kRemovals = 3 };

struct Block {
  BlockKind kind = BlockKind::kRecords;
  std::vector<Key> keys;           // Of records and of removals.
  std::vector<std::byte> records;  // One for each key.
  std::vector<KeyHistory> history;
  uint64_t records_offset = 0;  // In the file.
  Strings strings{};            // One for each record, if the manifest `has_strings`.
};

// Writes a new file in `folder`, and removes it on destruction unless it was closed.
class SegmentWriter {
 public:
  SegmentWriter(const Folder& folder, const Manifest& manifest);
  SegmentWriter(const SegmentWriter&) = delete;
  SegmentWriter& operator=(const SegmentWriter&) = delete;
  ~SegmentWriter();

  // `strings` has one for each key, and is for a manifest that `has_strings`. Null if none is
  // known.
  void AddRecords(const Key* keys, const std::byte* records, size_t n,
                  const Strings* strings = nullptr) {
    AddBlocks(BlockKind::kRecords, keys, records, n, strings);
  }
  void AddHistory(const KeyHistory* entries, size_t n) {
    AddBlocks(BlockKind::kHistory, entries, nullptr, n);
  }
  void AddRemovals(const Key* keys, size_t n) { AddBlocks(BlockKind::kRemovals, keys, nullptr, n); }
  // Makes the file durable. It stays locked while `*lock` lives.
  Segment Close(std::unique_ptr<File>* lock);

 private:
  void Append(const void* data, size_t bytes);
  void AddBlocks(BlockKind kind, const void* entries, const std::byte* records, size_t n,
                 const Strings* strings = nullptr);
  void AppendStrings(const Strings* strings, size_t first, size_t n);

  Folder folder_;
  size_t record_bytes_;
  bool has_strings_;
  Segment segment_;
  std::unique_ptr<File> file_;
  std::optional<OutputStream> stream_;
};

class SegmentReader {
 public:
  SegmentReader(const Folder& folder, const Manifest& manifest, const Segment& segment,
                Caching caching);

  const std::shared_ptr<File>& file() const { return file_; }
  uint64_t position() const { return stream_.position(); }
  // False at the end of a file that is all that the manifest says. Any other file is kDataLoss.
  bool Next(Block* block);

 private:
  void Take(void* data, size_t bytes);
  template <typename T>
  void TakeArray(std::vector<T>* array, size_t size);
  void TakeStrings(Strings* strings, size_t n);
  [[noreturn]] void Reject(const char* reason) const;

  size_t record_bytes_;
  bool has_strings_;
  Segment expected_;
  Segment seen_;
  std::shared_ptr<File> file_;
  InputStream stream_;
};

}  // namespace mxrec::checkpoint
