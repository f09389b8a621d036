#pragma once

#include <cstdint>
#include <functional>
#include <initializer_list>
#include <memory>
#include <string>
#include <vector>

#include "engine/base/bytes.h"
#include "engine/base/error.h"
#include "engine/math/gradient_sum.h"
#include "engine/table/resource.h"
#include "tf/c_api.h"

namespace mxrec::tf {

using Shape = std::vector<int64_t>;

// A tensor in host memory. Copies share its buffer, and keep it alive even beyond the op.
class Tensor {
 public:
  explicit Tensor(TF_Tensor* tensor);

  // Throws if the tensor has another type. T is float, int32_t, int64_t, uint8_t or bool.
  template <typename T>
  T* data() const {
    return static_cast<T*>(Data(kDataType<T>));
  }
  // Throws unless the tensor has one element.
  template <typename T>
  T scalar() const {
    ExpectSize(1, "a scalar input");
    return *data<T>();
  }
  template <typename T>
  std::vector<T> copy() const {
    return {data<T>(), data<T>() + size_};
  }
  // The bytes of a uint8 tensor. String tensors differ between releases, so ops take none.
  std::string text() const;
  Matrix matrix() const;

  size_t size() const { return size_; }
  Shape shape() const;
  void ExpectSize(size_t size, const char* what) const;
  TF_Tensor* get() const { return tensor_.get(); }

 private:
  void* Data(int type) const;

  std::shared_ptr<TF_Tensor> tensor_;
  size_t size_;
};

// TensorFlow keeps one for each stateful op in each session, and frees it with the session.
struct KernelState {
  std::mutex mutex;
  std::unique_ptr<TableHandle> handle;  // MxRecTable's.
  std::shared_ptr<void> owned;          // Any other op's.
};

// One run of one op. Lists of inputs or outputs are numbered as if they were flattened.
class Context {
 public:
  Context(TF_OpKernelContext* context, KernelState& state) : context_(context), state_(state) {}

  int inputs() const;
  int outputs() const;
  int64_t step() const;

  Tensor input(int index);
  // A handle input is a table's handle number, alone or followed by a batch's id. With no id,
  // the ops of one Session.run are one batch.
  int64_t handle(int index);
  std::shared_ptr<Table> table(int index) { return TableOf(handle(index)); }
  BatchId batch(int index);
  // Takes the buffers of a table's cache from the inputs at `*next`, and moves that on: all its
  // fields, or the weights and the slots of `optimizer`. The result keeps their tensors alive.
  CacheBuffers cache_buffers(const TableConfig& config, int* next,
                             const OptimizerSpec* optimizer = nullptr);

  // Sets an output, and returns its memory, not yet filled.
  template <typename T>
  T* output(int index, const Shape& shape) {
    return static_cast<T*>(Allocate(index, kDataType<T>, sizeof(T), shape));
  }
  // As `output`, in memory that the engine reuses from step to step. For a result that as a rule
  // goes to another of our ops: a stock op cannot write its own result over it.
  float* output_rows(int index, size_t rows, size_t dim);
  // As `output`, and keeps `owner` until TensorFlow is done with the tensor, however the step ends.
  template <typename T>
  T* output(int index, const Shape& shape, std::shared_ptr<void> owner) {
    return static_cast<T*>(AllocateOwning(index, kDataType<T>, sizeof(T), shape, std::move(owner)));
  }
  // Sets an output to memory that is aligned to 64 bytes, and that lives as long as `owner`.
  template <typename T>
  void adopt(int index, const Shape& shape, T* data, std::shared_ptr<void> owner) {
    Adopt(index, kDataType<T>, sizeof(T), shape, data, std::move(owner));
  }
  // Sets two outputs, from `index` on: the cache rows that `sum` reaches, and their sums.
  void output_sums(int index, const GradientSum& sum, size_t dim);
  void output_text(int index, const std::string& text);
  // Sets an output of TensorFlow's `type` to `bytes`, with no copy if they are aligned to 64.
  void output_bytes(int index, int type, size_t element_bytes, const Shape& shape,
                    const Bytes& bytes);
  // Sets an output to an existing tensor, with no copy.
  void forward(int index, const Tensor& tensor);

  KernelState& state() { return state_; }

 private:
  void* Allocate(int index, int type, size_t element_bytes, const Shape& shape);
  void* AllocateOwning(int index, int type, size_t element_bytes, const Shape& shape,
                       std::shared_ptr<void> owner);
  void Adopt(int index, int type, size_t element_bytes, const Shape& shape, void* data,
             std::shared_ptr<void> owner);

  TF_OpKernelContext* context_;
  KernelState& state_;
  std::vector<Tensor> held_;  // Pointers into inputs stay valid for the whole run.
};

// Specs are those of TensorFlow's REGISTER_OP. Kernels cannot read attributes on 1.15, so an op has
// only those that its lists need: "keys: N * int64" declares a length, and "after: T" a list of
// types. Output shapes are unknown until Python sets them.
using Specs = std::initializer_list<const char*>;

void RunKernel(void (*kernel)(Context&), void* instance, TF_OpKernelContext* context);
bool RegisterOp(const char* name, bool is_stateful, Specs inputs, Specs outputs,
                void (*compute)(void*, TF_OpKernelContext*), Specs attributes = {});

template <void (*kKernel)(Context&)>
void Compute(void* instance, TF_OpKernelContext* context) {
  RunKernel(kKernel, instance, context);
}

// These register a CPU op while the library loads. What `kKernel` throws becomes the op's status.
// Exported models hold these ops, so a released op's signature never changes.
template <void (*kKernel)(Context&)>
bool StatefulOp(const char* name, Specs inputs, Specs outputs) {
  return RegisterOp(name, true, inputs, outputs, Compute<kKernel>);
}
template <void (*kKernel)(Context&)>
bool PureOp(const char* name, Specs inputs, Specs outputs) {
  return RegisterOp(name, false, inputs, outputs, Compute<kKernel>);
}

}  // namespace mxrec::tf
