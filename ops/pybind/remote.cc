// The engine's Remote, served by mx_rec/native/remote.py. Calls come from any thread, and may come
// under a table's lock, so no binding may wait for that lock while it has the GIL.

#include "engine/base/remote.h"

#include <glob.h>
#include <sys/stat.h>

#include <algorithm>
#include <filesystem>

#include "engine/base/error.h"
#include "pybind/module.h"

namespace mxrec::python {
namespace {

namespace py = pybind11;

template <typename Call>
auto InPython(Call call) {
  py::gil_scoped_acquire acquired;
  try {
    return call();
  } catch (const py::error_already_set& error) {
    const std::string text = py::bytes(py::str(error.value()).attr("encode")("utf-8", "replace"));
    if (error.matches(PyExc_FileNotFoundError)) Fail(Code::kNotFound, text);
    // A Saver would replace a kFailedPrecondition with a guess that the directory is missing.
    if (error.matches(PyExc_OSError)) Fail(Code::kInternal, text);
    // An op cannot raise it, so Python raises it again once the op has failed.
    if (error.matches(PyExc_KeyboardInterrupt)) PyErr_SetInterrupt();
    Fail(Code::kInternal, "A request to remote storage stopped with ", error.what());
  }
}

class PythonFile final : public RemoteFile {
 public:
  explicit PythonFile(py::object file) : file_(file.release()) {}
  ~PythonFile() override {
    if (!Remote::IsInstalled()) return;  // The interpreter is ending, or has ended.
    try {
      InPython([&] { py::reinterpret_steal<py::object>(file_).attr("release")(); });
    } catch (const Error&) {
      // Its lease runs out.
    }
  }

  uint64_t Size() override {
    return InPython([&] { return file_.attr("size").cast<uint64_t>(); });
  }
  size_t ReadUpTo(uint64_t offset, void* data, size_t bytes) override {
    return InPython([&] {
      return file_.attr("read_into")(offset, py::memoryview::from_memory(data, bytes))
          .cast<size_t>();
    });
  }
  void Append(const void* data, size_t bytes) override {
    InPython([&] { file_.attr("append")(py::bytes(static_cast<const char*>(data), bytes)); });
  }
  void Close() override {
    InPython([&] { file_.attr("close")(); });
  }
  void Lease() override {
    InPython([&] { file_.attr("lease")(); });
  }

 private:
  py::handle file_;  // Owned.
};

class PythonRemote final : public Remote {
 public:
  explicit PythonRemote(py::object host) : host_(host.release()) {}

  std::unique_ptr<RemoteFile> OpenToRead(const std::string& path) override {
    return InPython([&] { return std::make_unique<PythonFile>(Call("open_to_read", path)); });
  }
  std::unique_ptr<RemoteFile> Create(const std::string& path) override {
    return InPython([&] { return std::make_unique<PythonFile>(Call("create", path)); });
  }
  int Download(const std::string& path) override {
    return InPython([&] { return Call("download", path).cast<int>(); });
  }
  FileType TypeOf(const std::string& path) override {
    return InPython([&] {
      const py::object is_directory = Call("is_directory", path);
      if (is_directory.is_none()) return FileType::kMissing;
      return is_directory.cast<bool>() ? FileType::kDirectory : FileType::kRegular;
    });
  }
  std::vector<std::string> List(const std::string& directory) override {
    return InPython([&] { return Call("names_in", directory).cast<std::vector<std::string>>(); });
  }
  void MakeDirectories(const std::string& path) override {
    InPython([&] { Call("make_directories", path); });
  }
  void Copy(const std::string& from, const std::string& to) override {
    InPython([&] { Call("copy", from, to); });
  }
  void Remove(const std::string& path) override {
    InPython([&] { Call("remove", path); });
  }
  bool IsLeased(const std::string& path) override {
    return InPython([&] { return Call("is_leased", path).cast<bool>(); });
  }

 private:
  template <typename... Paths>
  py::object Call(const char* function, const Paths&... paths) const {
    return host_.attr(function)(py::bytes(paths)...);
  }

  py::handle host_;  // Owned, for ever.
};

// For each descriptor, in any process, of a file that has had one of the names: its inode and size.
// In Python each of these thousands of calls would wait for the GIL.
std::vector<std::pair<ino_t, off_t>> OpenFiles(const std::vector<std::string>& names) {
  glob_t descriptors{};
  const std::unique_ptr<glob_t, void (*)(glob_t*)> owner(&descriptors, globfree);
  glob("/proc/[0-9]*/fd/*", GLOB_NOSORT, nullptr, &descriptors);
  std::vector<std::pair<ino_t, off_t>> found;
  for (size_t i = 0; i < descriptors.gl_pathc; ++i) {
    std::error_code is_gone;
    const std::string name =
        std::filesystem::read_symlink(descriptors.gl_pathv[i], is_gone).filename();
    const auto starts_it = [&](const std::string& start) { return name.rfind(start, 0) == 0; };
    struct stat file;
    if (std::any_of(names.begin(), names.end(), starts_it) &&
        stat(descriptors.gl_pathv[i], &file) == 0) {
      found.emplace_back(file.st_ino, file.st_size);
    }
  }
  return found;
}

const bool kRemoteBound = AddBindings([](py::module_& module) {
  module.def("open_files", OpenFiles, py::call_guard<py::gil_scoped_release>());
  module.def("install_remote", [](py::object host) {
    Remote::Install(host.is_none() ? nullptr : new PythonRemote(std::move(host)));
  });
});

}  // namespace
}  // namespace mxrec::python
