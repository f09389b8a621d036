// What `mx-rec checkpoint edit` needs. Paths, indexes and manifests cross as bytes.

#include "engine/base/error.h"
#include "engine/checkpoint/editor.h"
#include "engine/checkpoint/tensor_index.h"
#include "pybind/module.h"
#include "pybind/strings.h"

namespace mxrec::python {
namespace {

namespace py = pybind11;

struct OwningEditor {
  Array<float> rows;  // The editor reads them where they are, which may be in a mapped file.
  checkpoint::TableEditor editor;
};

OwningEditor* NewEditor(const Array<Key>& removed, const Array<Key>& assigned,
                        const py::list& strings, const Array<float>& rows, std::optional<int> dim,
                        float stddev, const std::map<std::string, float>& slot_values,
                        std::optional<int64_t> clock, int64_t least_count,
                        const std::optional<std::string>& dtype) {
  if (rows.ndim() != 2 || rows.shape(0) != assigned.size()) {
    Fail(Code::kInvalidArgument, rows.size(), " values are not ", assigned.size(), " rows.");
  }
  checkpoint::TableEdit edit{{removed.data(), removed.data() + removed.size()},
                             {assigned.data(), assigned.data() + assigned.size()},
                             StringsIn(strings),
                             rows.data(),
                             static_cast<int>(rows.shape(1)),
                             dim,
                             stddev,
                             slot_values,
                             clock,
                             least_count};
  if (dtype) edit.dtype = checkpoint::DTypeCalled(*dtype).value();
  return new OwningEditor{rows, checkpoint::TableEditor(std::move(edit))};
}

// (manifest, removed, replaced, added)
py::tuple ApplyEdit(OwningEditor& owner, const std::string& prefix, const std::string& manifest,
                    const py::function& progress) {
  checkpoint::EditedTable done;
  {
    py::gil_scoped_release released;
    done = owner.editor.Apply({prefix, nullptr}, manifest, [&](uint64_t bytes) {
      py::gil_scoped_acquire acquired;
      progress(bytes);
    });
  }
  return py::make_tuple(py::bytes(done.manifest), done.removed, done.replaced, done.added);
}

void BindEditing(py::module_& module) {
  py::class_<OwningEditor>(module, "CheckpointEditor")
      .def(py::init(&NewEditor))
      .def("apply", ApplyEdit)
      .def("found", [](const OwningEditor& owner) { return owner.editor.Found(); });
  module.def("data_file_count", checkpoint::DataFileCount);
  module.def("with_byte_vectors",
             [](const std::string& index, const std::string& path,
                const std::map<std::string, std::string>& values, uint64_t shard, uint64_t offset) {
               return py::bytes(checkpoint::WithByteVectors(index, path, values, shard, offset));
             });
  module.def("remove_row_files_but",
             [](const std::string& prefix, const std::set<std::string>& names) {
               py::gil_scoped_release released;
               checkpoint::Folder(prefix, nullptr).RemoveAllBut(names);
             });
}

const bool kEditingBound = AddBindings(BindEditing);

}  // namespace
}  // namespace mxrec::python
