#include "tf/kernel.h"

#include <algorithm>
#include <cctype>
#include <cstdio>

#include "engine/base/bytes.h"

namespace mxrec::tf {
namespace {

class Status {
 public:
  Status() : status_(Api().NewStatus(), Api().DeleteStatus) {}

  TF_Status* get() const { return status_.get(); }
  bool ok() const { return Api().GetCode(get()) == 0; }
  const char* message() const { return Api().Message(get()); }
  void Check() const {
    if (!ok()) Fail(Code::kInternal, "TensorFlow refused a call from an mx_rec op: ", message());
  }

 private:
  std::unique_ptr<TF_Status, void (*)(TF_Status*)> status_;
};

// An op for many tables has hundreds of inputs and outputs, and each needs a status that is OK.
const Status& ThreadStatus() {
  thread_local Status status;
  if (!status.ok()) status = Status();
  return status;
}

size_t BytesOf(const Shape& shape, size_t element_bytes) {
  size_t bytes = element_bytes;
  for (int64_t length : shape) {
    if (length < 0 || __builtin_mul_overflow(bytes, length, &bytes) || bytes >> 62 != 0) {
      Fail(Code::kInvalidArgument, "A result cannot have a dimension of ", length, ".");
    }
  }
  return bytes;
}

// In the order of their first use. An attribute's name is one capital letter.
std::vector<std::string> AttributesOf(Specs inputs, Specs outputs) {
  std::vector<std::string> all;
  for (const Specs& specs : {inputs, outputs}) {
    for (const std::string spec : specs) {
      const std::string type = spec.substr(spec.find(": ") + 2);
      if (!std::isupper(type[0])) continue;
      const std::string attribute =
          type.substr(0, 1) + (type.size() > 1 ? ": int >= 1" : ": list(type)");
      if (std::count(all.begin(), all.end(), attribute) == 0) all.push_back(attribute);
    }
  }
  return all;
}

}  // namespace

Tensor::Tensor(TF_Tensor* tensor) : tensor_(tensor, Api().DeleteTensor), size_(1) {
  for (int i = Api().NumDims(tensor) - 1; i >= 0; --i) size_ *= Api().Dim(tensor, i);
}

std::string Tensor::text() const {
  const uint8_t* bytes = data<uint8_t>();
  return std::string(bytes, bytes + size_);
}

Matrix Tensor::matrix() const {
  const Shape lengths = shape();
  if (lengths.size() != 2)
    Fail(Code::kInvalidArgument, "Rows have rank 2, not ", lengths.size(), ".");
  return {data<float>(), static_cast<size_t>(lengths[0]), static_cast<size_t>(lengths[1])};
}

Shape Tensor::shape() const {
  Shape shape(Api().NumDims(get()));
  for (size_t i = 0; i < shape.size(); ++i) shape[i] = Api().Dim(get(), static_cast<int>(i));
  return shape;
}

void Tensor::ExpectSize(size_t size, const char* what) const {
  if (size_ != size) {
    Fail(Code::kInvalidArgument, "Expected ", size, " values in ", what, ", and got ", size_, ".");
  }
}

void* Tensor::Data(int type) const {
  if (Api().TensorType(get()) != type) {
    Fail(Code::kInvalidArgument, "Expected a tensor of type ", type, ", and got one of type ",
         Api().TensorType(get()), ".");
  }
  return Api().TensorData(get());
}

int Context::inputs() const { return Api().NumInputs(context_); }
int Context::outputs() const { return Api().NumOutputs(context_); }
int64_t Context::step() const { return Api().StepId(context_); }

Tensor Context::input(int index) {
  if (index >= inputs()) Fail(Code::kInvalidArgument, "The op has too few inputs: ", inputs(), ".");
  const Status& status = ThreadStatus();
  TF_Tensor* tensor = nullptr;
  Api().GetInput(context_, index, &tensor, status.get());
  status.Check();
  return held_.emplace_back(tensor);
}

int64_t Context::handle(int index) {
  const Tensor handle = input(index);
  return handle.size() == 2 ? *handle.data<int64_t>() : handle.scalar<int64_t>();
}

// The sign bit keeps a run's batch apart from those of NewBatchId.
BatchId Context::batch(int index) {
  const Tensor handle = input(index);
  return handle.size() == 2 ? handle.data<int64_t>()[1] : step() | INT64_MIN;
}

CacheBuffers Context::cache_buffers(const TableConfig& config, int* next,
                                    const OptimizerSpec* optimizer) {
  auto tensors = std::make_shared<std::vector<Tensor>>();
  CacheBuffers buffers{{}, tensors};
  const size_t count = optimizer != nullptr ? 1 + optimizer->slots() : config.layout.size();
  for (size_t i = 0; i < count; ++i) {
    const size_t words = optimizer == nullptr || i == 0 ? config.layout[i].words()
                         : optimizer->IsRowWise(i)      ? 1
                                                        : config.dim();
    const Tensor& field = tensors->emplace_back(input((*next)++));
    field.ExpectSize(config.cache_rows * words, "a table's cache");
    buffers.fields.push_back(AsBytes(field.data<float>()));
  }
  return buffers;
}

void Context::forward(int index, const Tensor& tensor) {
  const Status& status = ThreadStatus();
  Api().SetOutput(context_, index, tensor.get(), status.get());
  status.Check();
}

void Context::output_text(int index, const std::string& text) {
  std::copy(text.begin(), text.end(), output<uint8_t>(index, {static_cast<int64_t>(text.size())}));
}

void Context::output_bytes(int index, int type, size_t element_bytes, const Shape& shape,
                           const Bytes& bytes) {
  if (bytes.size == 0) {
    Allocate(index, type, element_bytes, shape);
  } else {
    Adopt(index, type, element_bytes, shape, bytes.data.get(), bytes.data);
  }
}

float* Context::output_rows(int index, size_t rows, size_t dim) {
  const Shape shape = {static_cast<int64_t>(rows), static_cast<int64_t>(dim)};
  const size_t size = BytesOf(shape, sizeof(float));
  if (!Bytes::IsPooled(size)) return output<float>(index, shape);
  const Bytes bytes = Bytes::Allocate(size);
  adopt(index, shape, bytes.as<float>(), bytes.data);
  return bytes.as<float>();
}

void Context::output_sums(int index, const GradientSum& sum, size_t dim) {
  int32_t* rows = output<int32_t>(index, {static_cast<int64_t>(sum.size())});
  sum.Write(dim, rows, output_rows(index + 1, sum.size(), dim));
}

void* Context::Allocate(int index, int type, size_t element_bytes, const Shape& shape) {
  const size_t bytes = BytesOf(shape, element_bytes);
  TF_Tensor* tensor =
      Api().AllocateTensor(type, shape.data(), static_cast<int>(shape.size()), bytes);
  if (tensor == nullptr) throw std::bad_alloc();
  const Tensor& held = held_.emplace_back(tensor);
  void* data = Api().TensorData(tensor);
  if (data == nullptr && bytes != 0) throw std::bad_alloc();
  forward(index, held);
  return data;
}

void* Context::AllocateOwning(int index, int type, size_t element_bytes, const Shape& shape,
                              std::shared_ptr<void> owner) {
  const Bytes bytes = Bytes::Allocate(BytesOf(shape, element_bytes));
  Adopt(index, type, element_bytes, shape, bytes.data.get(),
        std::make_shared<std::pair<Bytes, std::shared_ptr<void>>>(bytes, std::move(owner)));
  return bytes.data.get();
}

// TensorFlow copies a buffer that is less aligned, and releases the original at once.
void Context::Adopt(int index, int type, size_t element_bytes, const Shape& shape, void* data,
                    std::shared_ptr<void> owner) {
  const size_t bytes = BytesOf(shape, element_bytes);
  const auto release = [](void*, size_t, void* kept) {
    delete static_cast<std::shared_ptr<void>*>(kept);
  };
  auto* kept = new std::shared_ptr<void>(std::move(owner));
  forward(index,
          held_.emplace_back(Api().NewTensor(type, shape.data(), static_cast<int>(shape.size()),
                                             data, bytes, release, kept)));
}

void RunKernel(void (*kernel)(Context&), void* instance, TF_OpKernelContext* context) {
  const auto fail = [&](Code code, const char* message) {
    Status status;
    Api().SetStatus(status.get(), static_cast<int>(code), message);
    Api().OpKernelContext_Failure(context, status.get());
  };
  try {
    Context run(context, *static_cast<KernelState*>(instance));
    kernel(run);
  } catch (const Error& error) {
    fail(error.code(), error.what());
  } catch (const std::bad_alloc&) {
    fail(Code::kResourceExhausted,
         "The host is out of memory. Lower device_vocabulary_size or host_vocabulary_size, or give "
         "the tables an SSD tier and max_ram_bytes.");
  } catch (const std::exception& error) {
    fail(Code::kInternal, error.what());
  }
}

bool RegisterOp(const char* name, bool is_stateful, Specs inputs, Specs outputs,
                void (*compute)(void*, TF_OpKernelContext*), Specs attributes) {
  const CApi& api = Api();
  // Nothing can be thrown while a library loads. Python finds the op missing, and raises.
  const auto give_up = [&](const char* reason) {
    std::fprintf(stderr, "mx_rec cannot register %s with this TensorFlow: %s\n", name, reason);
    return false;
  };
  if (api.missing != nullptr) return give_up(api.missing);

  TF_OpDefinitionBuilder* op = api.NewOpDefinitionBuilder(name);
  for (const char* input : inputs) api.OpDefinitionBuilderAddInput(op, input);
  for (const char* output : outputs) api.OpDefinitionBuilderAddOutput(op, output);
  for (const std::string& attribute : AttributesOf(inputs, outputs)) {
    api.OpDefinitionBuilderAddAttr(op, attribute.c_str());
  }
  for (const char* attribute : attributes) api.OpDefinitionBuilderAddAttr(op, attribute);
  // TensorFlow ignores the flag's value: any call makes the op stateful.
  if (is_stateful) api.OpDefinitionBuilderSetIsStateful(op, true);
  api.OpDefinitionBuilderSetShapeInferenceFunction(op, api.ShapeInferenceContextSetUnknownShape);
  Status status;
  api.RegisterOpDefinition(op, status.get());
  if (!status.ok()) return give_up(status.message());

  TF_KernelBuilder* kernel = api.NewKernelBuilder(
      name, "CPU", [](TF_OpKernelConstruction*) -> void* { return new KernelState; }, compute,
      [](void* instance) { delete static_cast<KernelState*>(instance); });
  api.RegisterKernelBuilder(name, kernel, status.get());
  return status.ok() || give_up(status.message());
}

}  // namespace mxrec::tf
