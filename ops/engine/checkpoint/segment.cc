#include "engine/checkpoint/segment.h"

#include <algorithm>
#include <cstring>
#include <random>

#include "engine/base/crc32c.h"
#include "engine/base/error.h"

namespace mxrec::checkpoint {
namespace {

static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__ && sizeof(KeyHistory) == 24);

// A block's entries fill at most this, unless it has only one. Part of the format.
constexpr size_t kMaxBlockBytes = size_t{1} << 20;
// Small enough to stay in the processor's cache between its checksum and its use.
constexpr size_t kUsualBlockBytes = size_t{256} << 10;

struct FileHeader {
  char magic[8] = {'M', 'X', 'R', 'E', 'C', 'R', 'O', 'W'};
  uint32_t version = kRowFileVersion;
  uint32_t record_words = 0;  // Of four bytes.
  uint64_t id = 0;
};

struct BlockHeader {
  BlockKind kind;
  uint32_t count;
};

FileHeader HeaderOf(const Manifest& manifest, uint64_t id) {
  FileHeader header;
  if (manifest.has_strings) header.version = kRowFileVersionWithStrings;
  if (manifest.has_small_records()) {
    header.version = manifest.has_strings ? kRowFileVersionWithSmallRecordsAndStrings
                                          : kRowFileVersionWithSmallRecords;
  }
  header.record_words = static_cast<uint32_t>(manifest.record_bytes() / 4);
  header.id = id;
  return header;
}

size_t EntryBytes(BlockKind kind, size_t record_bytes) {
  if (kind == BlockKind::kHistory) return sizeof(KeyHistory);
  return sizeof(Key) + (kind == BlockKind::kRecords ? record_bytes : 0);
}

uint64_t& CountOf(BlockKind kind, Segment& segment) {
  if (kind == BlockKind::kRecords) return segment.records;
  return kind == BlockKind::kHistory ? segment.histories : segment.removals;
}

}  // namespace

SegmentWriter::SegmentWriter(const Folder& folder, const Manifest& manifest)
    : folder_(folder), record_bytes_(manifest.record_bytes()), has_strings_(manifest.has_strings) {
  if (record_bytes_ > kMaxRecordBytes) {
    Fail(Code::kInvalidArgument, "Table '", manifest.name, "' cannot be saved with ",
         manifest.slots.size(), " slots of dim ", manifest.dim, ". Use fewer optimizers on it.");
  }
  std::random_device entropy;
  segment_.id = uint64_t{entropy()} << 32 | entropy();
  file_ = folder_.Create(manifest.FileName(segment_));
  stream_.emplace(file_.get());
  const FileHeader header = HeaderOf(manifest, segment_.id);
  Append(&header, sizeof(header));
}

SegmentWriter::~SegmentWriter() {
  stream_.reset();
  try {
    if (file_) folder_.system().Remove(file_->path());
  } catch (const Error&) {
    // No manifest lists it, so a later save collects it.
  }
}

void SegmentWriter::Append(const void* data, size_t bytes) {
  segment_.checksum = Crc32c(data, bytes, segment_.checksum);
  stream_->Write(data, bytes);
}

void SegmentWriter::AppendStrings(const Strings* strings, size_t first, size_t n) {
  std::vector<uint32_t> ends(n);
  if (strings == nullptr) return Append(ends.data(), n * sizeof(uint32_t));
  const size_t start = strings->start(first), bytes = strings->ends[first + n - 1] - start;
  if (bytes > UINT32_MAX) {
    Fail(Code::kInvalidArgument, "A key's string has ", bytes, " bytes, and 4 GiB can be saved.");
  }
  for (size_t i = 0; i < n; ++i) ends[i] = static_cast<uint32_t>(strings->ends[first + i] - start);
  Append(ends.data(), n * sizeof(uint32_t));
  if (bytes != 0) Append(strings->bytes.data() + start, bytes);
}

// A block has its header, its `entries`, their `records` and `strings` if it is of that kind, and
// the checksum.
void SegmentWriter::AddBlocks(BlockKind kind, const void* entries, const std::byte* records,
                              size_t n, const Strings* strings) {
  const size_t entry_bytes = EntryBytes(kind, 0), both = EntryBytes(kind, record_bytes_);
  const size_t most = std::max<size_t>(1, kUsualBlockBytes / both);
  if (!has_strings_) strings = nullptr;
  for (size_t first = 0, count; first < n; first += count) {
    count = std::min(most, n - first);
    if (strings != nullptr) {
      const size_t* ends = &strings->ends[first];
      count =
          std::upper_bound(ends + 1, ends + count, strings->start(first) + kUsualBlockBytes) - ends;
    }
    const BlockHeader header{kind, static_cast<uint32_t>(count)};
    Append(&header, sizeof(header));
    CountOf(kind, segment_) += header.count;
    Append(static_cast<const char*>(entries) + first * entry_bytes, header.count * entry_bytes);
    if (records != nullptr) Append(records + first * record_bytes_, header.count * record_bytes_);
    if (has_strings_ && kind == BlockKind::kRecords) AppendStrings(strings, first, count);
    stream_->Write(&segment_.checksum, sizeof(segment_.checksum));
  }
}

Segment SegmentWriter::Close(std::unique_ptr<File>* lock) {
  segment_.bytes = stream_->Finish();
  folder_.Sync();
  stream_.reset();
  *lock = std::move(file_);
  return segment_;
}

SegmentReader::SegmentReader(const Folder& folder, const Manifest& manifest, const Segment& segment,
                             Caching caching)
    : record_bytes_(manifest.record_bytes()),
      has_strings_(manifest.has_strings),
      expected_(segment),
      file_(folder.Open(manifest.FileName(segment), segment.bytes, caching)),
      stream_(file_.get(), segment.bytes) {
  const FileHeader wanted = HeaderOf(manifest, segment.id);
  FileHeader header;
  Take(&header, sizeof(header));
  if (std::memcmp(&header, &wanted, sizeof(header)) != 0) {
    Reject("its header is not the one that the checkpoint expects");
  }
}

void SegmentReader::Reject(const char* reason) const {
  Fail(Code::kDataLoss, "'", file_->path(), "' is damaged before byte ", position(), ": ", reason,
       ". Replace it with a whole copy, or use another checkpoint.");
}

void SegmentReader::Take(void* data, size_t bytes) {
  if (bytes > stream_.remaining()) Reject("a block runs past the end of the file");
  stream_.Read(data, bytes);
  seen_.checksum = Crc32c(data, bytes, seen_.checksum);
}

template <typename T>
void SegmentReader::TakeArray(std::vector<T>* array, size_t size) {
  array->resize(size);
  if (size != 0) Take(array->data(), size * sizeof(T));
}

void SegmentReader::TakeStrings(Strings* strings, size_t n) {
  std::vector<uint32_t> ends;
  TakeArray(&ends, n);
  const size_t bytes = ends.empty() ? 0 : ends.back();
  if (!std::is_sorted(ends.begin(), ends.end()) || bytes > stream_.remaining() ||
      (n > 1 && bytes > kMaxBlockBytes)) {
    Reject("the ends of a block's strings are not valid");
  }
  strings->ends.assign(ends.begin(), ends.end());
  strings->bytes.resize(bytes);
  if (bytes != 0) Take(strings->bytes.data(), bytes);
}

bool SegmentReader::Next(Block* block) {
  if (stream_.remaining() == 0) {
    if (seen_.records != expected_.records || seen_.histories != expected_.histories ||
        seen_.removals != expected_.removals || seen_.checksum != expected_.checksum) {
      Reject("it does not hold what the checkpoint lists");
    }
    return false;
  }
  BlockHeader header;
  Take(&header, sizeof(header));
  const auto [kind, count] = header;
  if (kind < BlockKind::kRecords || kind > BlockKind::kRemovals || count == 0 ||
      (count > 1 && count > kMaxBlockBytes / EntryBytes(kind, record_bytes_)) ||
      (CountOf(kind, seen_) += count) > CountOf(kind, expected_)) {
    Reject("a block's header is not valid");
  }
  block->kind = kind;
  TakeArray(&block->history, kind == BlockKind::kHistory ? count : 0);
  TakeArray(&block->keys, kind != BlockKind::kHistory ? count : 0);
  block->records_offset = position();
  TakeArray(&block->records, kind == BlockKind::kRecords ? count * record_bytes_ : 0);
  TakeStrings(&block->strings, has_strings_ && kind == BlockKind::kRecords ? count : 0);

  const uint32_t computed = seen_.checksum;
  uint32_t stored;
  Take(&stored, sizeof(stored));
  if (stored != computed) Reject("a checksum is wrong");
  seen_.checksum = computed;

  const auto is_no_key = [](const KeyHistory& entry) { return entry.key == kNoKey; };
  if (std::count(block->keys.begin(), block->keys.end(), kNoKey) != 0 ||
      std::any_of(block->history.begin(), block->history.end(), is_no_key)) {
    Reject("it holds key -1");
  }
  return true;
}

}  // namespace mxrec::checkpoint
