// Paths, shards and manifests cross as bytes.

#include <algorithm>

#include "engine/base/error.h"
#include "engine/checkpoint/file_rows.h"
#include "engine/checkpoint/rec_sdk/reader.h"
#include "engine/checkpoint/restore.h"
#include "engine/checkpoint/save.h"
#include "engine/checkpoint/settings.h"
#include "engine/checkpoint/table_writer.h"
#include "engine/table/resource.h"
#include "pybind/module.h"
#include "pybind/strings.h"

namespace mxrec::python {
namespace {

namespace py = pybind11;
using namespace checkpoint;

template <typename Work>
auto WithoutGil(Work work) {
  py::gil_scoped_release released;
  return work();
}

// In the order of a record.
std::vector<std::string> RowWiseSlots(const Manifest& manifest) {
  std::vector<std::string> names;
  for (const std::string& slot : manifest.slots) {
    if (manifest.row_wise_slots.count(slot) != 0) names.push_back(slot);
  }
  return names;
}

// Python sees every record as float32.
RecordConverter Widening(const Manifest& manifest) {
  return {manifest.Layout(), manifest.Layout(DType::kFloat32), ""};
}

py::object Describe(const std::string& prefix, const std::string& text) {
  using namespace py::literals;
  const Manifest manifest = ParseManifest(text, prefix);
  if (manifest.shard_count == 0) return py::none();
  const Folder folder(prefix, nullptr);
  uint64_t keys = 0;
  size_t increments = 0;
  int64_t clock = kNoTime;
  py::list files;
  for (const Shard& shard : manifest.shards) {
    keys += shard.keys;
    increments = std::max(increments, shard.segments.size() - 1);
    clock = std::max(clock, shard.clock);
    for (const Segment& segment : shard.segments) {
      files.append(
          py::make_tuple(py::bytes(folder.PathOf(manifest.FileName(segment))), segment.bytes));
    }
  }
  return py::dict(
      "name"_a = manifest.name, "dim"_a = manifest.dim, "size"_a = keys,
      "slots"_a = py::tuple(py::cast(manifest.slots)), "counters"_a = manifest.counters,
      "has_history"_a = manifest.has_history, "seed"_a = manifest.shards[0].seed,
      "clock"_a = clock == kNoTime ? std::nullopt : std::optional(clock),
      "shards"_a = manifest.shard_count, "increments"_a = increments, "files"_a = files,
      "version"_a = manifest.version, "rows_id"_a = manifest.RowsId(),
      "keep_strings"_a = manifest.has_strings,
      "key_type"_a = manifest.key_type == KeyType::kUnknown
                         ? std::nullopt
                         : std::optional(kKeyTypeNames[static_cast<int>(manifest.key_type)]),
      "value_dtype"_a = NameOf(manifest.dtype),
      "row_wise_slots"_a = py::tuple(py::cast(RowWiseSlots(manifest))),
      "state"_a = manifest.State());
}

std::unique_ptr<TableReader> OpenReader(const std::string& prefix, const std::string& manifest) {
  return std::make_unique<TableReader>(Folder(prefix, nullptr), ParseManifest(manifest, prefix),
                                       Partition(), Caching::kBuffered);
}

const Block* NextOf(TableReader& reader, BlockKind kind) {
  py::gil_scoped_release released;
  const Block* block = reader.Next();
  while (block != nullptr && block->kind != kind) block = reader.Next();
  return block;
}

// Its history follows its records, and is left for the calls that ask for it.
const Block* NextOf(rec_sdk::Reader& reader, BlockKind kind) {
  py::gil_scoped_release released;
  return kind == BlockKind::kRecords ? reader.NextRecords() : reader.NextHistory();
}

// (keys, records, strings or None), never empty; or None at the end.
template <typename Reader>
py::object NextRecords(Reader& reader) {
  const RecordConverter widening = Widening(reader.manifest());
  const size_t bytes = widening.bytes_out();
  while (const Block* block = NextOf(reader, BlockKind::kRecords)) {
    const size_t n =
        block->keys.size() - std::count(block->keys.begin(), block->keys.end(), kNoKey);
    if (n == 0) continue;
    Array<Key> keys(n);
    Array<float> records({n, bytes / sizeof(float)});
    const bool has_strings = reader.manifest().has_strings;
    py::list strings;
    for (size_t i = 0, kept = 0; kept < n; ++i) {
      if (block->keys[i] == kNoKey) continue;
      if (has_strings) strings.append(py::bytes(block->strings[i]));
      widening.Apply(block->keys[i], &block->records[i * widening.bytes_in()],
                     AsBytes(records.mutable_data()) + kept * bytes);
      keys.mutable_data()[kept++] = block->keys[i];
    }
    return py::make_tuple(keys, records, has_strings ? py::object(strings) : py::none());
  }
  return py::none();
}

// (keys, counts, stamps), likewise.
template <typename Reader>
py::object NextHistory(Reader& reader) {
  while (const Block* block = NextOf(reader, BlockKind::kHistory)) {
    std::vector<KeyHistory> live;
    std::copy_if(block->history.begin(), block->history.end(), std::back_inserter(live),
                 [](const KeyHistory& entry) { return entry.key != kNoKey; });
    if (live.empty()) continue;
    const auto column = [&](int64_t KeyHistory::* field) {
      Array<int64_t> values(live.size());
      for (size_t i = 0; i < live.size(); ++i) values.mutable_data()[i] = live[i].*field;
      return values;
    };
    return py::make_tuple(column(&KeyHistory::key), column(&KeyHistory::count),
                          column(&KeyHistory::stamp));
  }
  return py::none();
}

struct IndexedRows {
  explicit IndexedRows(TableReader& reader)
      : rows(reader, reader.manifest().dtype, 0), widening(Widening(reader.manifest())) {}

  FileRows rows;
  RecordConverter widening;
};

std::unique_ptr<IndexedRows> OpenRows(const std::string& prefix, const std::string& manifest) {
  py::gil_scoped_release released;
  TableReader reader(Folder(prefix, nullptr), ParseManifest(manifest, prefix), Partition(),
                     Caching::kRandom);
  return std::make_unique<IndexedRows>(reader);
}

py::tuple LookUp(const IndexedRows& table, const Array<Key>& keys) {
  const size_t n = keys.size(), from = table.widening.bytes_in(), to = table.widening.bytes_out();
  Array<float> records({n, to / sizeof(float)});
  Array<bool> found(n);
  WithoutGil([&] {
    std::vector<std::byte> saved(n * from);
    table.rows.ReadRecords(keys.data(), n, saved.data(), found.mutable_data());
    std::byte* const out = AsBytes(records.mutable_data());
    for (size_t i = 0; i < n; ++i)
      table.widening.Apply(keys.data()[i], &saved[i * from], out + i * to);
  });
  return py::make_tuple(records, found);
}

py::list LookUpStrings(IndexedRows& table, const Array<Key>& keys) {
  return ListOf(WithoutGil([&] { return table.rows.StringsOf(keys.data(), keys.size()); }));
}

std::unique_ptr<TableWriter> OpenWriter(const std::string& prefix, const std::string& name, int dim,
                                        const std::vector<std::string>& slots,
                                        std::optional<uint64_t> seed, const SavedCounters& counters,
                                        std::optional<bool> has_strings, const TableState& state,
                                        bool keep_strings, const std::string& dtype,
                                        const std::vector<std::string>& row_wise_slots) {
  Manifest schema{name, dim, slots, false, counters, 1, {}};
  schema.has_strings = keep_strings;
  schema.dtype = DTypeCalled(dtype).value();
  schema.row_wise_slots = {row_wise_slots.begin(), row_wise_slots.end()};
  if (has_strings) schema.key_type = *has_strings ? KeyType::kString : KeyType::kInteger;
  return std::make_unique<TableWriter>(Folder(prefix, nullptr), schema, seed, state);
}

void AddRecords(TableWriter& writer, const Array<Key>& keys, const Array<float>& records,
                const std::optional<py::list>& texts) {
  if (texts && texts->size() != static_cast<size_t>(keys.size())) {
    Fail(Code::kInvalidArgument, texts->size(), " strings are not one for each of ", keys.size(),
         " keys.");
  }
  const Strings strings = texts ? StringsIn(*texts) : Strings();
  if (static_cast<size_t>(records.nbytes()) != keys.size() * writer.record_bytes()) {
    Fail(Code::kInvalidArgument, records.size(), " values are not ", keys.size(), " records.");
  }
  writer.AddRecords(keys.data(), AsBytes(records.data()), keys.size(), texts ? &strings : nullptr);
}

// `entries` is [n, 3].
void AddHistory(TableWriter& writer, const Array<int64_t>& entries) {
  writer.AddHistory(reinterpret_cast<const KeyHistory*>(entries.data()), entries.size() / 3);
}

void BindSaving(py::module_& module) {
  module.def("last_saved_prefix", [] { return std::optional<py::bytes>(LastSavedPrefix()); });
  module.def("unsaved_manifest", UnsavedManifest);
  module.def("write_shard", [](int64_t handle, const std::string& prefix, bool in_full) {
    return py::bytes(WithoutGil([&] { return WriteShard(*TableOf(handle), prefix, in_full); }));
  });
  module.def("finish_save", [](const std::string& prefix, const std::vector<std::string>& texts) {
    WithoutGil([&] { FinishSave(prefix, texts); });
  });
  module.def("collect_orphans", [](const std::string& prefix) {
    WithoutGil([&] { Folder(prefix, nullptr).CollectOrphans(); });
  });
  module.def("restored_from", [](int64_t handle) {
    return py::bytes(WithoutGil([&] { return RestoredFrom(*TableOf(handle)); }));
  });
  module.def("set_step_to_restore", SetStepToRestore);
  module.def("set_saves_in_full", SetSavesInFull);
  module.def("saves_in_full", SavesInFull);
  py::class_<TableWriter>(module, "CheckpointWriter")
      .def(py::init(&OpenWriter))
      .def("add_records", AddRecords)
      .def("add_history", AddHistory)
      .def("advance_clock", &TableWriter::AdvanceClock)
      .def("close", [](TableWriter& writer) { return py::bytes(writer.Close()); })
      .def("abandon", &TableWriter::Abandon);
}

void BindReading(py::module_& module) {
  module.def("describe_checkpoint", Describe);
  module.def("verify_checkpoint", [](const std::string& prefix, const std::string& manifest,
                                     const py::function& progress) {
    py::gil_scoped_release released;
    Verify(Folder(prefix, nullptr), ParseManifest(manifest, prefix), [&](uint64_t bytes) {
      py::gil_scoped_acquire acquired;
      progress(bytes);
    });
  });
  py::class_<TableReader>(module, "CheckpointReader")
      .def(py::init(&OpenReader))
      .def("skip_files_of",
           [](TableReader& reader, const std::string& prefix, const std::string& manifest) {
             return reader.SkipFilesOf(ParseManifest(manifest, prefix));
           })
      .def("removed",
           [](const TableReader& reader) {
             return Array<Key>(reader.removed().size(), reader.removed().data());
           })
      .def("next_records", NextRecords<TableReader>)
      .def("next_history", NextHistory<TableReader>);
  py::class_<IndexedRows>(module, "CheckpointRows")
      .def(py::init(&OpenRows))
      .def("lookup", LookUp)
      .def("strings", LookUpStrings);
}

py::list BytesList(const std::vector<std::string>& texts) {
  py::list list;
  for (const std::string& text : texts) list.append(py::bytes(text));
  return list;
}

py::dict DescribeRecSdk(const rec_sdk::Reader& reader) {
  using namespace py::literals;
  const rec_sdk::SavedTable& table = reader.table();
  return py::dict("dim"_a = table.schema.dim, "slots"_a = BytesList(table.schema.slots),
                  "row_wise_slots"_a = BytesList(RowWiseSlots(table.schema)),
                  "records"_a = table.Records(), "counters"_a = table.schema.counters,
                  "state"_a = table.State(), "clock"_a = reader.clock(),
                  "has_ssd"_a = table.ssd.has_value(),
                  "eviction_threshold"_a = table.thresholds ? table.thresholds->eviction : kOff,
                  "skipped"_a = BytesList(table.skipped), "doubt"_a = py::bytes(table.doubt));
}

void BindRecSdk(py::module_& module) {
  using Texts = std::vector<std::string>;
  module.def("rec_sdk_folder", [](const std::string& prefix) {
    return std::optional<py::bytes>(rec_sdk::FolderOf(prefix));
  });
  module.def("rec_sdk_tables",
             [](const std::string& folder) { return BytesList(rec_sdk::TablesUnder(folder)); });
  module.def("rec_sdk_entry", [](const std::string& prefix, const std::string& table) {
    return py::bytes(rec_sdk::EntryOf(prefix, table));
  });
  py::class_<rec_sdk::Reader>(module, "RecSdkReader")
      .def(py::init([](const std::string& folder, const std::string& name,
                       const Texts& ssd_directories, const Texts& slots,
                       const std::set<std::string>& row_wise_slots) {
        return WithoutGil([&] {
          return std::make_unique<rec_sdk::Reader>(
              rec_sdk::SavedTable(folder, name, {ssd_directories, slots, row_wise_slots}),
              Partition(), true);
        });
      }))
      .def("describe", DescribeRecSdk)
      .def("next_records", NextRecords<rec_sdk::Reader>)
      .def("next_history", NextHistory<rec_sdk::Reader>);
}

const bool kCheckpointBound =
    AddBindings(BindSaving) && AddBindings(BindReading) && AddBindings(BindRecSdk);

}  // namespace
}  // namespace mxrec::python
