#pragma once

#include <cstddef>
#include <cstdint>
#include <string>
#include <vector>

#include "engine/math/precision.h"

namespace mxrec {

// A part of a record: the weights, or one of an optimizer's slots.
struct Field {
  std::string name;  // As checkpoints know it, such as "Adagrad_accumulator".
  DType dtype;
  size_t width;   // In values.
  size_t offset;  // In bytes, from the start of the record.

  size_t bytes() const { return RowBytes(dtype, width); }
  size_t words() const { return RowWords(dtype, width); }
};

struct Slot {
  std::string name;
  float initial_value;
  bool row_wise = false;  // It has one value, and not one for each weight.

  bool operator==(const Slot& other) const {
    return name == other.name && initial_value == other.initial_value && row_wise == other.row_wise;
  }
};

using FieldIndices = std::vector<int32_t>;

// What is stored for each key, in every tier and file: its weights, which are field 0, and then its
// slots, with no gaps. Mirrors `mx_rec.config.table.RecordLayout`.
class RecordLayout {
 public:
  explicit RecordLayout(size_t dim = 1, DType dtype = DType::kFloat32) {
    Add("weights", dtype, dim, 0);
  }
  // Slots are float32, whatever the weights are.
  void AddSlot(std::string name, float initial_value, bool row_wise = false) {
    slots_.push_back({name, initial_value, row_wise});
    Add(std::move(name), DType::kFloat32, row_wise ? 1 : weights().width, initial_value);
  }
  const std::vector<Slot>& slots() const { return slots_; }

  size_t size() const { return fields_.size(); }
  const Field& operator[](size_t index) const { return fields_[index]; }
  const Field& weights() const { return fields_[0]; }
  size_t record_bytes() const { return initial_record_.size(); }
  // Of these fields alone, laid end to end.
  size_t BytesOf(const FieldIndices& indices) const {
    size_t bytes = 0;
    for (int32_t index : indices) bytes += fields_[index].bytes();
    return bytes;
  }
  // A record with each slot's initial value. Its weights are zeros: the Initializer gives those.
  const std::byte* initial_record() const { return initial_record_.data(); }

 private:
  void Add(std::string name, DType dtype, size_t width, float initial_value) {
    fields_.push_back({std::move(name), dtype, width, record_bytes()});
    const std::vector<float> values(fields_.back().words(), initial_value);
    initial_record_.insert(initial_record_.end(), AsBytes(values.data()),
                           AsBytes(values.data() + values.size()));
  }

  std::vector<Field> fields_;
  std::vector<Slot> slots_;
  std::vector<std::byte> initial_record_;
};

}  // namespace mxrec
