#pragma once

#include <cstddef>
#include <cstdint>

struct TF_KernelBuilder;
struct TF_OpDefinitionBuilder;
struct TF_OpKernelConstruction;
struct TF_OpKernelContext;
struct TF_ShapeInferenceContext;
struct TF_Status;
struct TF_Tensor;

namespace mxrec::tf {

// TensorFlow's numbers for its data types.
template <typename T>
inline constexpr int kDataType = 0;
template <>
inline constexpr int kDataType<float> = 1;
template <>
inline constexpr int kDataType<int32_t> = 3;
template <>
inline constexpr int kDataType<uint8_t> = 4;
template <>
inline constexpr int kDataType<int64_t> = 9;
template <>
inline constexpr int kDataType<bool> = 10;

// The part of TensorFlow's C API that works alike in every supported release. Each entry is a name
// without its TF_ prefix, and a signature.
// clang-format off
#define MXREC_TF_FUNCTIONS(F)                                                                      \
  F(NewStatus, TF_Status*())                                                                       \
  F(DeleteStatus, void(TF_Status*))                                                                \
  F(SetStatus, void(TF_Status*, int, const char*))                                                 \
  F(GetCode, int(const TF_Status*))                                                                \
  F(Message, const char*(const TF_Status*))                                                        \
  F(AllocateTensor, TF_Tensor*(int, const int64_t*, int, size_t))                                  \
  F(NewTensor,                                                                                     \
    TF_Tensor*(int, const int64_t*, int, void*, size_t, void (*)(void*, size_t, void*), void*))    \
  F(DeleteTensor, void(TF_Tensor*))                                                                \
  F(TensorType, int(const TF_Tensor*))                                                             \
  F(TensorData, void*(const TF_Tensor*))                                                           \
  F(NumDims, int(const TF_Tensor*))                                                                \
  F(Dim, int64_t(const TF_Tensor*, int))                                                           \
  F(NumInputs, int(TF_OpKernelContext*))                                                           \
  F(NumOutputs, int(TF_OpKernelContext*))                                                          \
  F(GetInput, void(TF_OpKernelContext*, int, TF_Tensor**, TF_Status*))                             \
  F(SetOutput, void(TF_OpKernelContext*, int, const TF_Tensor*, TF_Status*))                       \
  F(StepId, int64_t(TF_OpKernelContext*))                                                          \
  F(OpKernelContext_Failure, void(TF_OpKernelContext*, TF_Status*))                                \
  F(NewOpDefinitionBuilder, TF_OpDefinitionBuilder*(const char*))                                  \
  F(OpDefinitionBuilderAddInput, void(TF_OpDefinitionBuilder*, const char*))                       \
  F(OpDefinitionBuilderAddOutput, void(TF_OpDefinitionBuilder*, const char*))                      \
  F(OpDefinitionBuilderAddAttr, void(TF_OpDefinitionBuilder*, const char*))                        \
  F(OpDefinitionBuilderSetIsStateful, void(TF_OpDefinitionBuilder*, bool))                         \
  F(OpDefinitionBuilderSetShapeInferenceFunction,                                                  \
    void(TF_OpDefinitionBuilder*, void (*)(TF_ShapeInferenceContext*, TF_Status*)))                \
  F(ShapeInferenceContextSetUnknownShape, void(TF_ShapeInferenceContext*, TF_Status*))             \
  F(RegisterOpDefinition, void(TF_OpDefinitionBuilder*, TF_Status*))                               \
  F(NewKernelBuilder,                                                                              \
    TF_KernelBuilder*(const char*, const char*, void* (*)(TF_OpKernelConstruction*),               \
                      void (*)(void*, TF_OpKernelContext*), void (*)(void*)))                      \
  F(RegisterKernelBuilder, void(const char*, TF_KernelBuilder*, TF_Status*))
// clang-format on

struct CApi {
  template <typename Signature>
  using Pointer = Signature*;
#define MXREC_DECLARE(name, ...) Pointer<__VA_ARGS__> name = nullptr;
  MXREC_TF_FUNCTIONS(MXREC_DECLARE)
#undef MXREC_DECLARE

  const char* missing = nullptr;  // A function that the process lacks, if any.
};

// Found among the libraries that TensorFlow has loaded. Which one has which function differs
// between releases, and none of them is global.
const CApi& Api();

}  // namespace mxrec::tf
