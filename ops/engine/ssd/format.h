#pragma once

// The bytes of a segment file. See docs/formats.md.

#include <cstring>
#include <string>

#include "engine/base/crc32c.h"
#include "engine/base/error.h"
#include "engine/base/file.h"
#include "engine/base/keys.h"

namespace mxrec {

// Starts every block.
struct BlockHeader {
  char magic[8] = {'M', 'X', 'R', 'E', 'C', 'S', 'S', 'D'};
  uint32_t version = 1;
  uint32_t record_words = 0;  // Of four bytes.
  uint32_t block_bytes = 0;
  uint32_t records = 0;
};
static_assert(sizeof(BlockHeader) == 24);

// A stored record: its key, its fields, and the CRC-32C of both.
class RecordFormat {
 public:
  explicit RecordFormat(size_t record_bytes) : record_bytes_(record_bytes) {}

  size_t record_bytes() const { return record_bytes_; }
  size_t bytes() const { return checked_bytes() + sizeof(uint32_t); }  // As it is stored.

  void Pack(Key key, const std::byte* record, char* stored) const {
    std::memcpy(stored, &key, sizeof key);
    std::memcpy(stored + sizeof key, record, record_bytes_);
    const uint32_t crc = Crc32c(stored, checked_bytes());
    std::memcpy(stored + checked_bytes(), &crc, sizeof crc);
  }
  bool IsWhole(const char* stored) const {
    uint32_t crc;
    std::memcpy(&crc, stored + checked_bytes(), sizeof crc);
    return crc == Crc32c(stored, checked_bytes());
  }
  static Key KeyOf(const char* stored) {
    Key key;
    std::memcpy(&key, stored, sizeof key);
    return key;
  }
  void Unpack(const char* stored, std::byte* record) const {
    std::memcpy(record, stored + sizeof(Key), record_bytes_);
  }

 private:
  size_t checked_bytes() const { return sizeof(Key) + record_bytes_; }

  size_t record_bytes_;
};

[[noreturn]] inline void FailDamaged(const std::string& path, uint64_t offset) {
  Fail(Code::kDataLoss, "'", path, "' is damaged at byte ", offset,
       ": the disk is failing, or something else wrote to the file. Check the disk, "
       "and restore the last checkpoint.");
}

// Fills `data` with bytes that have been written to the segment.
inline void ReadSegment(const File& file, uint64_t offset, char* data, size_t bytes) {
  const size_t read = file.ReadUpTo(offset, data, bytes);
  if (read < bytes) FailDamaged(file.path(), offset + read);
}

}  // namespace mxrec
