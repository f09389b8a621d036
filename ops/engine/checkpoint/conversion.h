#pragma once

#include <string>
#include <vector>

#include "engine/checkpoint/segment.h"

namespace mxrec::checkpoint {

// Gives rows in another precision, rounded to nearest. Any thread may call it.
class RowConverter {
 public:
  // A finite value that `to` cannot hold is an error, whose text has `source` after "Key 7 of".
  RowConverter(size_t dim, DType from, DType to, std::string source);

  bool is_identity() const { return from_ == to_; }
  size_t bytes_in() const { return RowBytes(from_, dim_); }
  size_t bytes_out() const { return RowBytes(to_, dim_); }

  // The rows do not overlap.
  void Apply(Key key, const std::byte* row, std::byte* out) const;
  // Throws if Apply would for one of the block's keys, but for kNoKey.
  void Check(const Block& block) const;

 private:
  size_t dim_;
  DType from_, to_;
  std::string source_;
};

// A RowConverter's `source`.
std::string TableIn(const std::string& table, const std::string& prefix);

// Whether every value of one type is also a value of the other.
inline bool IsExact(DType from, DType to) { return from == to || to == DType::kFloat32; }

// The field of `saved` that has the name and the width of `slot`, or else 0.
size_t FindSlot(const RecordLayout& saved, const Field& slot);

// Lays records out for a table of the same dim, which may have another precision and other slots.
class RecordConverter {
 public:
  // A slot has its initial value unless it `takes_slots` and FindSlot finds it.
  RecordConverter(const RecordLayout& from, const RecordLayout& to, std::string source,
                  bool takes_slots = true);

  size_t bytes_in() const { return bytes_in_; }
  size_t bytes_out() const { return initial_record_.size(); }

  void Apply(Key key, const std::byte* record, std::byte* out) const;
  // Valid until the next call. The records of kNoKey are left out of account, and hold anything.
  const std::byte* Apply(const Key* keys, const std::byte* records, size_t n);

 private:
  struct Copy {
    bool is_saved;  // Otherwise `from` is in the initial record.
    size_t from, to, bytes;
  };

  RowConverter rows_;
  size_t bytes_in_;
  std::vector<std::byte> initial_record_;
  std::vector<Copy> slots_;
  bool is_identity_;
  std::vector<std::byte> buffer_;
};

}  // namespace mxrec::checkpoint
