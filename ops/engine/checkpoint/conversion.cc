#include "engine/checkpoint/conversion.h"

#include <cstring>

#include "engine/base/error.h"
#include "engine/math/precision.h"

namespace mxrec::checkpoint {

RowConverter::RowConverter(size_t dim, DType from, DType to, std::string source)
    : dim_(dim), from_(from), to_(to), source_(std::move(source)) {}

void RowConverter::Apply(Key key, const std::byte* row, std::byte* out) const {
  if (is_identity()) return void(std::memcpy(out, row, bytes_out()));
  if (to_ == DType::kFloat32) return Widen(from_, row, 1, dim_, AsFloats(out));
  thread_local std::vector<float> values;
  values.resize(dim_);
  Widen(from_, row, 1, dim_, values.data());
  if (const float* value = FirstOverflow(to_, values.data(), dim_)) {
    Fail(Code::kInvalidArgument, "Key ", key, " of ", source_, " has the value ", *value,
         ", which is too large for ", NameOf(to_),
         ". Use a value_dtype that holds it, or give the key another row.");
  }
  Narrow(to_, values.data(), 1, dim_, out);
}

void RowConverter::Check(const Block& block) const {
  if (IsExact(from_, to_) || block.keys.empty()) return;
  const size_t stride = block.records.size() / block.keys.size();
  std::vector<std::byte> unused(bytes_out());
  for (size_t i = 0; i < block.keys.size(); ++i) {
    if (block.keys[i] != kNoKey) Apply(block.keys[i], &block.records[i * stride], unused.data());
  }
}

std::string TableIn(const std::string& table, const std::string& prefix) {
  return "table '" + table + "' in checkpoint '" + prefix + "'";
}

size_t FindSlot(const RecordLayout& saved, const Field& slot) {
  for (size_t f = 1; f < saved.size(); ++f) {
    if (saved[f].name == slot.name && saved[f].width == slot.width) return f;
  }
  return 0;
}

RecordConverter::RecordConverter(const RecordLayout& from, const RecordLayout& to,
                                 std::string source, bool takes_slots)
    : rows_(from.weights().width, from.weights().dtype, to.weights().dtype, std::move(source)),
      bytes_in_(from.record_bytes()),
      initial_record_(to.initial_record(), to.initial_record() + to.record_bytes()),
      is_identity_(rows_.is_identity() && from.size() == to.size()) {
  for (size_t f = 1; f < to.size(); ++f) {
    const size_t found = takes_slots ? FindSlot(from, to[f]) : 0;
    const size_t offset = found != 0 ? from[found].offset : to[f].offset;
    slots_.push_back({found != 0, offset, to[f].offset, to[f].bytes()});
    is_identity_ &= found == f;
  }
}

void RecordConverter::Apply(Key key, const std::byte* record, std::byte* out) const {
  rows_.Apply(key, record, out);
  for (const Copy& slot : slots_) {
    const std::byte* source = slot.is_saved ? record : initial_record_.data();
    std::memcpy(out + slot.to, source + slot.from, slot.bytes);
  }
}

const std::byte* RecordConverter::Apply(const Key* keys, const std::byte* records, size_t n) {
  if (is_identity_) return records;
  buffer_.resize(n * bytes_out());
  for (size_t i = 0; i < n; ++i) {
    if (keys[i] != kNoKey) Apply(keys[i], records + i * bytes_in_, &buffer_[i * bytes_out()]);
  }
  return buffer_.data();
}

}  // namespace mxrec::checkpoint
