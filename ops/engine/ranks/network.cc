#include "engine/ranks/network.h"

#include <dlfcn.h>

#include <algorithm>
#include <cstring>
#include <vector>

#include "engine/base/error.h"

namespace mxrec {
namespace {

// MPI counts in ints.
constexpr size_t kMostBytesAtOnce = size_t{1} << 30;

// A handle is an int in some libraries and a pointer in others. On the little-endian machines that
// we run on, either is passed in a register, and written to the front of a zeroed Handle.
using Handle = uintptr_t;

template <typename... Arguments>
class MpiFunction {
 public:
  MpiFunction(void* library, const char* name)
      : name_(name), function_(reinterpret_cast<int (*)(Arguments...)>(dlsym(library, name))) {
    if (function_ != nullptr) return;
    Fail(Code::kFailedPrecondition, "The MPI library that mpi4py loaded has no ", name,
         ". Use a shared library of MPI 3.0 or later.");
  }

  void operator()(Arguments... arguments) const {
    const int code = function_(arguments...);
    if (code != 0) Fail(Code::kInternal, name_, " failed with MPI's error ", code, ".");
  }

 private:
  const char* name_;
  int (*function_)(Arguments...);
};

class Mpi final : public Network {
 public:
  Mpi(const MpiAbi& abi, void* library) : abi_(abi), library_(library) {}

  void Send(const Bytes& bytes, int peer, int tag, const Hold& hold) override {
    Begin(isend_, bytes, peer, tag, hold);
  }

  void Receive(const Bytes& into, int peer, int tag, const Hold& hold) override {
    Begin(irecv_, into, peer, tag, hold);
  }

  std::optional<Bytes> ReceiveAny(int tag, const Hold& hold) override {
    int found = 0, size = 0;
    Handle message = 0, request = 0;
    improbe_(abi_.any_source, tag, abi_.communicator, &found, &message, Statuses(1));
    if (!found) return std::nullopt;
    get_count_(Statuses(1), abi_.byte_type, &size);
    const Bytes into = Bytes::Allocate(size);
    imrecv_(into.data.get(), size, abi_.byte_type, &message, &request);
    Keep(request, into, hold);
    return into;
  }

  void Progress() override {
    if (transfers_.empty()) return;
    const size_t width = abi_.request_bytes;
    int count = 0;
    complete_.resize(transfers_.size());
    testsome_(static_cast<int>(transfers_.size()), requests_.data(), &count, complete_.data(),
              Statuses(transfers_.size()));
    complete_.resize(std::max(count, 0));
    std::sort(complete_.rbegin(), complete_.rend());
    for (const int i : complete_) {
      std::swap(transfers_[i], transfers_.back());
      transfers_.pop_back();
      std::memmove(&requests_[i * width], &requests_[transfers_.size() * width], width);
    }
    requests_.resize(transfers_.size() * width);
  }

  bool is_busy() const override { return !transfers_.empty(); }

 private:
  using Start = MpiFunction<void*, int, Handle, int, int, Handle, Handle*>;

  void Begin(const Start& start, const Bytes& bytes, int peer, int tag, const Hold& hold) {
    for (size_t done = 0; done < bytes.size; done += kMostBytesAtOnce) {
      const auto size = static_cast<int>(std::min(bytes.size - done, kMostBytesAtOnce));
      Handle request = 0;
      start(bytes.data.get() + done, size, abi_.byte_type, peer, tag, abi_.communicator, &request);
      Keep(request, bytes, hold);
    }
  }

  void Keep(Handle request, const Bytes& bytes, const Hold& hold) {
    const auto* front = reinterpret_cast<const char*>(&request);
    requests_.insert(requests_.end(), front, front + abi_.request_bytes);
    transfers_.emplace_back(bytes, hold);
  }

  void* Statuses(size_t n) {
    statuses_.resize(std::max(statuses_.size(), n * abi_.status_bytes));
    return statuses_.data();
  }

  const MpiAbi abi_;
  void* const library_;
  const Start isend_{library_, "MPI_Isend"}, irecv_{library_, "MPI_Irecv"};
  const MpiFunction<int, int, Handle, int*, Handle*, void*> improbe_{library_, "MPI_Improbe"};
  const MpiFunction<void*, Handle, int*> get_count_{library_, "MPI_Get_count"};
  const MpiFunction<void*, int, Handle, Handle*, Handle*> imrecv_{library_, "MPI_Imrecv"};
  const MpiFunction<int, void*, int*, int*, void*> testsome_{library_, "MPI_Testsome"};
  std::vector<std::pair<Bytes, Hold>> transfers_;
  std::vector<char> requests_;  // One for each transfer, as the library lays them out.
  std::vector<char> statuses_;
  std::vector<int> complete_;
};

}  // namespace

std::unique_ptr<Network> ConnectToMpi(const MpiAbi& abi) {
  void* library = dlopen(abi.module_path.c_str(), RTLD_NOW | RTLD_NOLOAD);
  if (library == nullptr || abi.request_bytes > sizeof(Handle)) {
    Fail(Code::kFailedPrecondition, "Cannot call the MPI library through '", abi.module_path,
         "'. Use mpi4py with MPICH, Open MPI or a library derived from one.");
  }
  return std::make_unique<Mpi>(abi, library);
}

}  // namespace mxrec
