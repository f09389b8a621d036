#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>

#include "engine/base/bytes.h"

namespace mxrec {

// Transfers between ranks. Nothing blocks, and those with one sender and tag match in order.
// Not thread-safe.
class Network {
 public:
  // The network keeps a transfer's hold until it is complete, so a weak_ptr tells when some all
  // are.
  using Hold = std::shared_ptr<void>;

  virtual ~Network() = default;

  virtual void Send(const Bytes& bytes, int peer, int tag, const Hold& hold) = 0;
  virtual void Receive(const Bytes& into, int peer, int tag, const Hold& hold) = 0;
  // Begins to receive what any rank has sent with `tag`, if any has.
  virtual std::optional<Bytes> ReceiveAny(int tag, const Hold& hold) = 0;
  // Moves the transfers on.
  virtual void Progress() = 0;
  virtual bool is_busy() const = 0;
};

// What differs between MPI libraries, as mpi4py knows it.
struct MpiAbi {
  std::string module_path;  // Of a loaded shared object that is linked to the library.
  uintptr_t communicator;
  uintptr_t byte_type;
  int any_source;
  size_t request_bytes;
  size_t status_bytes;
};

// Calls the MPI library that the process has initialized, with none of its headers.
std::unique_ptr<Network> ConnectToMpi(const MpiAbi& abi);

}  // namespace mxrec
