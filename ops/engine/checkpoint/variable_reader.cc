#include "engine/checkpoint/variable_reader.h"

#include <algorithm>
#include <cstring>
#include <utility>

#include "engine/base/crc32c.h"
#include "engine/base/error.h"
#include "engine/checkpoint/conversion.h"

namespace mxrec::checkpoint {
namespace {

constexpr size_t kVariableBlockBytes = size_t{1} << 20;

}  // namespace

// The bytes of one tensor, in order, through the parts that it was saved in.
class VariableReader::TensorStream {
 public:
  TensorStream(FileSystem& system, const TensorList& tensors, const std::string& name,
               uint64_t rows, size_t row_bytes, uint64_t first_row)
      : system_(&system), name_(name) {
    const TensorList::Entry& whole = tensors.entries.at(name);
    uint64_t next = 0;
    bool fits = whole.type == kFloatTensor && !whole.shape.empty() && whole.shape[0] == rows;
    for (const auto& [first, entry] : PartsOf(tensors, name)) {
      fits &= first == next && entry.bytes % row_bytes == 0;
      next += entry.bytes / row_bytes;
      if (next <= first_row) continue;
      if (parts_.empty()) to_skip_ = (first_row - first) * row_bytes;
      parts_.push_back({DataPath(tensors, entry), entry});
    }
    if (!fits || next != rows) {
      Fail(Code::kFailedPrecondition, "The variable '", name, "' in checkpoint '", tensors.prefix,
           "' is not ", rows, " rows of ", row_bytes / sizeof(float),
           " float32, saved whole or split by rows. Use a checkpoint of this model.");
    }
  }

  void Read(std::byte* out, size_t bytes) {
    if (to_skip_ != 0) Skip(std::exchange(to_skip_, 0));
    while (bytes != 0) {
      const Part& part = parts_[part_];
      if (!file_) file_ = system_->OpenToRead(part.path);
      const size_t n = std::min<uint64_t>(bytes, part.entry.bytes - position_);
      file_->Read(part.entry.offset + position_, out, n);
      checksum_ = Crc32c(out, n, checksum_);
      out += n, bytes -= n, position_ += n;
      if (position_ < part.entry.bytes) continue;
      CheckTensor(part.entry, checksum_, part.path, name_);
      ++part_, position_ = 0, checksum_ = 0;
      file_.reset();
    }
  }

  // A checksum covers its whole part.
  void Finish() {
    if (position_ != 0) Skip(parts_[part_].entry.bytes - position_);
  }

 private:
  struct Part {
    std::string path;
    TensorList::Entry entry;
  };

  void Skip(uint64_t bytes) {
    std::vector<std::byte> unused(std::min<uint64_t>(bytes, kVariableBlockBytes));
    for (size_t n; (n = std::min<uint64_t>(bytes, unused.size())) != 0; bytes -= n) {
      Read(unused.data(), n);
    }
  }

  FileSystem* system_;
  std::string name_;
  std::vector<Part> parts_;
  uint64_t to_skip_ = 0;
  size_t part_ = 0;
  uint64_t position_ = 0;
  uint32_t checksum_ = 0;
  std::shared_ptr<File> file_;
};

VariableReader::VariableReader(const std::string& prefix, const Manifest& entry,
                               const TableConfig& config)
    : manifest_(entry), partition_(Partition::Of(config)) {
  const Folder folder(prefix, config.file_system);
  const TensorList tensors = ListTensors(folder.system(), folder.prefix());
  const SavedVariable& variable = *entry.variable;
  if (tensors.entries.empty()) {
    Fail(Code::kDataLoss, "Table '", config.name, "' cannot read '", prefix,
         ".index', which is missing or damaged. Replace it with a whole copy, or use another ",
         "checkpoint.");
  }
  if (tensors.entries.count(variable.tensors[0]) == 0) {
    Fail(Code::kNotFound, "Checkpoint '", prefix, "' has neither table '", config.name,
         "' nor the variable '", variable.tensors[0],
         "' that it replaces. Use a checkpoint of this model, converted with the same options.");
  }
  manifest_.slots.clear();
  manifest_.row_wise_slots.clear();
  std::vector<float> initial = config.initializer.constant_row;
  initial.resize(config.dim(), config.initializer.center);
  initial_record_.assign(AsBytes(initial.data()), AsBytes(initial.data() + initial.size()));
  const RecordLayout saved = entry.Layout();
  for (size_t f = 0; f < variable.tensors.size(); ++f) {
    const std::string& name = variable.tensors[f];
    if (f != 0) {
      const size_t own = FindSlot(config.layout, saved[f]);
      if (own == 0 || tensors.entries.count(name) == 0) continue;
      const bool is_row_wise = entry.row_wise_slots.count(saved[f].name) != 0;
      const uint64_t other_width = is_row_wise ? entry.dim : 1;
      const std::vector<uint64_t> other_shape = {variable.total_rows, other_width};
      if (entry.dim > 1 && tensors.entries.at(name).shape == other_shape) continue;
      manifest_.slots.push_back(saved[f].name);
      if (is_row_wise) manifest_.row_wise_slots.insert(saved[f].name);
      const std::byte* value = config.layout.initial_record() + config.layout[own].offset;
      initial_record_.insert(initial_record_.end(), value, value + config.layout[own].bytes());
    }
    fields_.emplace_back(folder.system(), tensors, name, variable.total_rows, saved[f].bytes(),
                         variable.first_row);
  }
  const bool is_constant = config.initializer.distribution == Distribution::kConstant &&
                           config.initializer.sample.empty();
  if (!is_constant || !config.reads_initial_rows) initial_record_.clear();
}

VariableReader::~VariableReader() = default;

const Block* VariableReader::Next() {
  const RecordLayout layout = manifest_.Layout();
  const size_t record_bytes = layout.record_bytes();
  const size_t n =
      std::min<uint64_t>(manifest_.variable->rows - done_, 1 + kVariableBlockBytes / record_bytes);
  if (n == 0) {
    for (TensorStream& field : fields_) field.Finish();
    return nullptr;
  }
  block_.keys.resize(n);
  block_.records.resize(n * record_bytes);
  std::byte* records = block_.records.data();
  for (size_t f = 0; f < fields_.size(); ++f) {
    const size_t bytes = layout[f].bytes();
    values_.resize(n * bytes);
    fields_[f].Read(values_.data(), values_.size());
    for (size_t i = 0; i < n; ++i) {
      std::memcpy(records + i * record_bytes + layout[f].offset, &values_[i * bytes], bytes);
    }
  }
  for (size_t i = 0; i < n; ++i) {
    const auto key = static_cast<Key>(done_++);
    const bool is_initial =
        !initial_record_.empty() &&
        std::memcmp(records + i * record_bytes, initial_record_.data(), record_bytes) == 0;
    block_.keys[i] = is_initial || !partition_.Owns(key) ? kNoKey : key;
  }
  return &block_;
}

void VariableReader::RejectRepeatedKey() const {
  Fail(Code::kDataLoss, "Table '", manifest_.name, "' did not take each row of its variable once.");
}

}  // namespace mxrec::checkpoint
