#pragma once

#include <cstddef>
#include <cstdint>
#include <string>
#include <vector>

namespace mxrec {

enum class DType { kFloat32 };
constexpr size_t SizeOf(DType) { return sizeof(float); }

// Tiers, swaps and files move bytes. These are for math/ and the kernels, which know the dtype.
inline std::byte* AsBytes(float* values) { return reinterpret_cast<std::byte*>(values); }
inline const std::byte* AsBytes(const float* values) {
  return reinterpret_cast<const std::byte*>(values);
}
inline float* AsFloats(std::byte* bytes) { return reinterpret_cast<float*>(bytes); }

// A part of a record: the weights, or one of an optimizer's slots.
struct Field {
  std::string name;  // As checkpoints know it, such as "Adagrad_accumulator".
  DType dtype;
  size_t width;   // In values.
  size_t offset;  // In bytes, from the start of the record.

  size_t bytes() const { return width * SizeOf(dtype); }
};

struct Slot {
  std::string name;
  float initial_value;

  bool operator==(const Slot& other) const {
    return name == other.name && initial_value == other.initial_value;
  }
};

using FieldIndices = std::vector<int32_t>;

// What is stored for each key, in every tier and file: its weights, which are field 0, and then its
// slots, with no gaps. Mirrors `mx_rec.config.table.RecordLayout`.
class RecordLayout {
 public:
  explicit RecordLayout(size_t dim = 1) { Add("weights", dim, 0); }
  // The slot is as wide as the weights.
  void AddSlot(std::string name, float initial_value) {
    slots_.push_back({name, initial_value});
    Add(std::move(name), weights().width, initial_value);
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
  void Add(std::string name, size_t width, float initial_value) {
    fields_.push_back({std::move(name), DType::kFloat32, width, record_bytes()});
    const std::vector<float> values(width, initial_value);
    initial_record_.insert(initial_record_.end(), AsBytes(values.data()),
                           AsBytes(values.data() + width));
  }

  std::vector<Field> fields_;
  std::vector<Slot> slots_;
  std::vector<std::byte> initial_record_;
};

}  // namespace mxrec
