#include "engine/checkpoint/editor.h"

#include <algorithm>
#include <cstring>

#include "engine/base/error.h"
#include "engine/math/initializer.h"
#include "engine/table/clock.h"
#include "engine/table/config.h"

namespace mxrec::checkpoint {
namespace {

template <typename Visit>
void ForEachBlock(SegmentReader reader, const TableEditor::Progress& progress, Visit visit) {
  Block block;
  uint64_t reported = 0;
  for (bool more = true; more;) {
    more = reader.Next(&block);
    if (more) visit(&block);
    progress(reader.position() - std::exchange(reported, reader.position()));
  }
}

Segment Finished(SegmentWriter& writer) {
  std::unique_ptr<File> lock;
  return writer.Close(&lock);
}

}  // namespace

// Lays records out for another dim or dtype. Each field keeps its first columns.
class TableEditor::Reshaper {
 public:
  Reshaper(const TableEditor& editor, const Manifest& saved, const Manifest& schema,
           const std::string& prefix, uint64_t seed)
      : editor_(editor),
        from_(saved.Layout()),
        to_(schema.Layout(schema.dtype, editor.edit_.slot_values)),
        widened_(std::min(saved.dim, schema.dim), saved.dtype, DType::kFloat32, ""),
        narrowed_(schema.dim, DType::kFloat32, schema.dtype, TableIn(saved.name, prefix)),
        seed_(seed) {
    config_.name = schema.name;
    config_.layout = RecordLayout(schema.dim);
    if (editor.edit_.stddev > 0) config_.initializer.distribution = Distribution::kNormal;
    config_.initializer.spread = editor.edit_.stddev;
  }

  // Valid until the next call. The weights of the assigned keys are left for the caller to write.
  std::byte* Apply(const Key* keys, const std::byte* records, size_t n) {
    const size_t dim = to_.weights().width, bytes = to_.record_bytes();
    rows_.resize(n * dim);
    buffer_.resize(n * bytes);
    if (dim > from_.weights().width) {
      const Initializer initializer(config_, seed_);
      Initializer::Filler filler(initializer);
      for (size_t i = 0; i < n; ++i) filler.Add(keys[i], AsBytes(&rows_[i * dim]));
    }
    for (size_t i = 0; i < n; ++i) {
      const std::byte* record = records + i * from_.record_bytes();
      std::byte *row = AsBytes(&rows_[i * dim]), *out = &buffer_[i * bytes];
      std::memcpy(out, to_.initial_record(), bytes);
      widened_.Apply(keys[i], record, row);
      if (editor_.numbers_.Find(keys[i]) == kNowhere) narrowed_.Apply(keys[i], row, out);
      for (size_t f = 1; f < to_.size(); ++f) {
        std::memcpy(out + to_[f].offset, record + from_[f].offset,
                    std::min(from_[f].bytes(), to_[f].bytes()));
      }
    }
    return buffer_.data();
  }

 private:
  const TableEditor& editor_;
  RecordLayout from_, to_;
  RowConverter widened_, narrowed_;
  uint64_t seed_;
  TableConfig config_;
  std::vector<float> rows_;
  std::vector<std::byte> buffer_;
};

TableEditor::TableEditor(TableEdit edit) : edit_(std::move(edit)) {
  if (edit_.dim && (*edit_.dim < 1 || *edit_.dim > kMaxDim)) {
    Fail(Code::kInvalidArgument, "A table's dim is 1 to ", kMaxDim, ", and not ", *edit_.dim, ".");
  }
  if (edit_.strings.size() != edit_.assigned.size()) {
    Fail(Code::kInvalidArgument, "An edit needs one string for each key that it assigns.");
  }
  for (const std::vector<Key>* keys : {&edit_.removed, &edit_.assigned}) {
    for (const Key key : *keys) {
      if (key == kNoKey || numbers_.Find(key) != kNowhere) {
        Fail(Code::kInvalidArgument, "An edit cannot list key ", key,
             key == kNoKey ? ", which means no key. Leave it out." : " twice. Keep one of them.");
      }
      numbers_.Insert(key, static_cast<Location>(numbers_.size()));
    }
  }
  found_.resize(numbers_.size());
}

std::vector<bool> TableEditor::Found() const {
  return {found_.begin(), found_.begin() + edit_.removed.size()};
}

bool TableEditor::Reshapes(const Manifest& saved) const {
  return edit_.dim.value_or(saved.dim) != saved.dim ||
         edit_.dtype.value_or(saved.dtype) != saved.dtype;
}

RowConverter TableEditor::AssignedRows(const Manifest& schema) const {
  return {static_cast<size_t>(schema.dim), DType::kFloat32, schema.dtype,
          "the rows to assign to table '" + schema.name + "'"};
}

const std::byte* TableEditor::RowOf(Location number) const {
  return AsBytes(edit_.rows + (number - edit_.removed.size()) * edit_.row_dim);
}

std::string_view TableEditor::StringOf(Location number) const {
  return edit_.strings[number - edit_.removed.size()];
}

// Takes the removed keys out. The assigned rows are put in once the records are reshaped.
bool TableEditor::EditRecords(const Manifest& saved, Block* block, Survey* survey) {
  const size_t bytes = saved.record_bytes();
  const bool is_reshaped = Reshapes(saved);
  bool changes = is_reshaped;
  const RowConverter assigned = AssignedRows(saved);
  std::vector<std::byte> row(assigned.bytes_out());
  Strings strings;
  size_t kept = 0;
  for (size_t i = 0; i < block->keys.size(); ++i) {
    const std::byte* record = &block->records[i * bytes];
    std::string_view text = saved.has_strings ? block->strings[i] : "";
    if (const Location number = numbers_.Find(block->keys[i]); number != kNowhere) {
      found_[number] = true;
      bool differs = IsRemoved(number) || is_reshaped;
      if (!differs) {
        assigned.Apply(block->keys[i], RowOf(number), row.data());
        differs = std::memcmp(record, row.data(), row.size()) != 0;
      }
      if (saved.has_strings && text.empty() && !IsRemoved(number)) {
        text = StringOf(number);
        differs |= !text.empty();
      }
      if (survey != nullptr) survey->records.emplace_back(number, differs);
      changes |= differs;
      if (IsRemoved(number)) continue;
    }
    if (saved.has_strings) strings.Add(text);
    if (kept != i) std::memcpy(&block->records[kept * bytes], record, bytes);
    block->keys[kept++] = block->keys[i];
  }
  block->keys.resize(kept);
  block->strings = std::move(strings);
  return changes;
}

bool TableEditor::EditHistory(Block* block) {
  bool changes = false;
  size_t kept = 0;
  for (KeyHistory entry : block->history) {
    const Location number = numbers_.Find(entry.key);
    if (IsRemoved(number)) {
      changes = found_[number] = true;
      continue;
    }
    if (number != kNowhere && entry.count > 0 && entry.count < edit_.least_count) {
      entry.count = edit_.least_count;
      changes = true;
    }
    // As when a live table's clock restarts.
    if (edit_.clock && entry.stamp != kNoTime &&
        (entry.stamp > *edit_.clock || IsImplausible(entry.stamp, *edit_.clock))) {
      entry.stamp = *edit_.clock;
      changes = true;
    }
    block->history[kept++] = entry;
  }
  block->history.resize(kept);
  return changes;
}

bool TableEditor::EditRemovals(Block* block, Survey* survey) {
  const size_t count = block->keys.size();
  size_t kept = 0;
  for (const Key key : block->keys) {
    const Location number = numbers_.Find(key);
    if (number != kNowhere) {
      found_[number] = true;
      if (survey != nullptr) survey->removals.push_back(number);
    }
    if (!IsRemoved(number)) block->keys[kept++] = key;
  }
  block->keys.resize(kept);
  return kept != count;
}

// Whether the block, once it is written, differs from what was read.
bool TableEditor::Edit(const Manifest& saved, Block* block, Survey* survey) {
  switch (block->kind) {
    case BlockKind::kRecords:
      return EditRecords(saved, block, survey);
    case BlockKind::kHistory:
      return EditHistory(block);
    case BlockKind::kRemovals:
      return EditRemovals(block, survey);
  }
  return false;
}

TableEditor::Survey& TableEditor::SurveyOf(const Folder& folder, const Manifest& saved,
                                           const Segment& segment, const Progress& progress) {
  const std::pair name(segment.id, segment.checksum);
  if (const auto known = surveys_.find(name); known != surveys_.end()) {
    progress(segment.bytes);
    return known->second;
  }
  Survey survey;
  survey.changes = Reshapes(saved);  // Even a file with no record has a width.
  ForEachBlock({folder, saved, segment, Caching::kDirect}, progress,
               [&](Block* block) { survey.changes |= Edit(saved, block, &survey); });
  return surveys_[name] = std::move(survey);
}

Segment TableEditor::Rewrite(const Folder& folder, const Manifest& saved, const Manifest& schema,
                             const Shard& shard, const Segment& segment, const Progress& progress) {
  SegmentWriter writer(folder, schema);
  Reshaper reshaper(*this, saved, schema, folder.prefix(), shard.seed.value_or(0));
  const RowConverter assigned = AssignedRows(schema);
  const size_t bytes = schema.record_bytes(), most = std::max<size_t>(1, (1 << 20) / bytes);
  const auto add_records = [&](Block* block, size_t first, size_t n) {
    const Key* keys = &block->keys[first];
    std::byte* records = &block->records[first * saved.record_bytes()];
    if (Reshapes(saved)) records = reshaper.Apply(keys, records, n);
    Strings strings;
    for (size_t i = 0; i < n && saved.has_strings; ++i) strings.Add(block->strings[first + i]);
    for (size_t i = 0; i < n && !edit_.assigned.empty(); ++i) {
      const Location number = numbers_.Find(keys[i]);
      if (number != kNowhere) assigned.Apply(keys[i], RowOf(number), records + i * bytes);
    }
    writer.AddRecords(keys, records, n, saved.has_strings ? &strings : nullptr);
  };
  ForEachBlock({folder, saved, segment, Caching::kDirect}, progress, [&](Block* block) {
    Edit(saved, block, nullptr);
    const std::vector<Key>& keys = block->keys;
    switch (block->kind) {
      case BlockKind::kRecords:
        for (size_t first = 0; first < keys.size(); first += most) {
          add_records(block, first, std::min(most, keys.size() - first));
        }
        break;
      case BlockKind::kHistory:
        writer.AddHistory(block->history.data(), block->history.size());
        break;
      case BlockKind::kRemovals:
        writer.AddRemovals(keys.data(), keys.size());
        break;
    }
  });
  return Finished(writer);
}

Segment TableEditor::WriteNewKeys(const Folder& folder, const Manifest& schema,
                                  const std::vector<Location>& numbers) const {
  SegmentWriter writer(folder, schema);
  const RecordLayout layout = schema.Layout(schema.dtype, edit_.slot_values);
  const RowConverter assigned = AssignedRows(schema);
  const size_t bytes = schema.record_bytes(), most = std::max<size_t>(1, (1 << 20) / bytes);
  for (size_t first = 0; first < numbers.size(); first += most) {
    const size_t n = std::min(most, numbers.size() - first);
    std::vector<Key> keys(n);
    std::vector<std::byte> records(n * bytes);
    Strings strings;
    for (size_t i = 0; i < n; ++i) {
      strings.Add(StringOf(numbers[first + i]));
      keys[i] = edit_.assigned[numbers[first + i] - edit_.removed.size()];
      std::memcpy(&records[i * bytes], layout.initial_record(), bytes);
      assigned.Apply(keys[i], RowOf(numbers[first + i]), &records[i * bytes]);
    }
    writer.AddRecords(keys.data(), records.data(), n, schema.has_strings ? &strings : nullptr);
  }
  return Finished(writer);
}

void TableEditor::EditShard(const Folder& folder, const Manifest& saved, const Manifest& schema,
                            Shard* shard, EditedTable* result, const Progress& progress) {
  std::vector<bool> has_row(numbers_.size()), differs(numbers_.size());
  for (Segment& segment : shard->segments) {
    Survey& survey = SurveyOf(folder, saved, segment, progress);
    for (const Location number : survey.removals) has_row[number] = false;
    for (const auto& [number, is_other] : survey.records) {
      has_row[number] = true;
      differs[number] = is_other;
    }
    const auto& copy = survey.copy;
    if (survey.changes &&
        !(copy && folder.Adopt(copy->first, schema.FileName(copy->second), copy->second.bytes))) {
      survey.copy.emplace(folder, Rewrite(folder, saved, schema, *shard, segment, progress));
    } else {
      progress(segment.bytes);
    }
    if (survey.changes) segment = copy->second;
  }

  std::vector<Location> added;
  for (Location number = 0; number < has_row.size(); ++number) {
    if (has_row[number]) {
      ++(IsRemoved(number) ? result->removed : result->replaced);
      shard->keys -= IsRemoved(number);
      result->serves_other_rows |= differs[number];
    } else if (!IsRemoved(number) && OwnerOf(edit_.assigned[number - edit_.removed.size()],
                                             schema.shard_count) == shard->number) {
      added.push_back(number);
    }
  }
  if (!added.empty()) shard->segments.push_back(WriteNewKeys(folder, schema, added));
  shard->keys += added.size();
  result->added += added.size();
  if (edit_.clock) {
    shard->clock = *edit_.clock;
    shard->state.erase("clock_steps");
    shard->state.erase("rival_steps");
  }
}

EditedTable TableEditor::Apply(const Folder& folder, const std::string& manifest,
                               const Progress& progress) {
  const Manifest saved = ParseManifest(manifest, folder.prefix());
  Manifest edited = saved;
  edited.dim = edit_.dim.value_or(saved.dim);
  edited.dtype = edit_.dtype.value_or(saved.dtype);
  if (!edit_.assigned.empty() && edit_.row_dim != edited.dim) {
    Fail(Code::kInvalidArgument, "Table '", saved.name, "' has dim ", edited.dim, " in '",
         folder.prefix(), "', and the rows to assign have dim ", edit_.row_dim,
         ". Give rows of its dim, or resize it too.");
  }
  EditedTable result;
  for (Shard& shard : edited.shards) EditShard(folder, saved, edited, &shard, &result, progress);
  result.serves_other_rows |= result.added != 0 || edited.dim != saved.dim;
  result.serves_other_rows |= !IsExact(saved.dtype, edited.dtype);
  const bool hides_rows = ValueIn(saved.State(), "hidden_below", 0) > 0;
  result.serves_other_rows |= hides_rows && !edit_.assigned.empty();
  // So a server that has these rows still takes the changes since this checkpoint.
  if (!result.serves_other_rows) edited.SetRowsId(saved.RowsId());
  result.manifest = edited.Text();
  if (result.manifest == saved.Text()) {
    result.manifest = manifest;
  } else {
    folder.Sync();
  }
  return result;
}

}  // namespace mxrec::checkpoint
