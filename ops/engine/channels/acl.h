// The part of Huawei's ACL that channels use. It is loaded at run time, so mx_rec builds without
// CANN.

#pragma once

#include <cstddef>
#include <cstdint>
#include <string>
#include <vector>

namespace mxrec::channels {

// Each entry is a function's name and signature. Channels, datasets and items are opaque pointers.
// clang-format off
#define MXREC_ACL_FUNCTIONS(F)                                                      \
  F(aclInit, int(const char*))                                                      \
  F(aclrtSetDevice, int(int32_t))                                                   \
  F(acltdtCreateChannelWithCapacity, void*(uint32_t, const char*, size_t))          \
  F(acltdtDestroyChannel, int(void*))                                               \
  F(acltdtQueryChannelSize, int(void*, size_t*))                                    \
  F(acltdtSendTensor, int(void*, void*, int32_t))                                   \
  F(acltdtReceiveTensor, int(void*, void*, int32_t))                                \
  F(acltdtCreateDataset, void*())                                                   \
  F(acltdtDestroyDataset, int(void*))                                               \
  F(acltdtAddDataItem, int(void*, void*))                                           \
  F(acltdtGetDatasetSize, size_t(void*))                                            \
  F(acltdtGetDataItem, void*(void*, size_t))                                        \
  F(acltdtCreateDataItem, void*(int, const int64_t*, size_t, int, void*, size_t))   \
  F(acltdtDestroyDataItem, int(void*))                                              \
  F(acltdtGetTensorTypeFromItem, int(void*))                                        \
  F(acltdtGetDataTypeFromItem, int(void*))                                          \
  F(acltdtGetDataAddrFromItem, void*(void*))                                        \
  F(acltdtGetDataSizeFromItem, size_t(void*))                                       \
  F(acltdtGetDimNumFromItem, size_t(void*))                                         \
  F(acltdtGetDimsFromItem, int(void*, int64_t*, size_t))
// clang-format on

class Acl {
 public:
  static constexpr int kRepeatedInit = 100002;
  static constexpr int kQueueEmpty = 207013;
  static constexpr int kQueueFull = 207014;

  // Later calls of Get give these libraries in place of CANN's. None means CANN's again.
  static void Use(const std::vector<std::string>& libraries);
  // Loads and initializes the libraries at its first call. They stay for the life of the process.
  static const Acl& Get();
  // Whether there is a library for Get to load.
  static bool IsInstalled();

  // ACL keeps the current device for each thread.
  void SetDevice(int32_t device) const;
  // A function that only some machines have. Throws if this one lacks it.
  template <typename Signature>
  Signature* Find(const char* name) const {
    return reinterpret_cast<Signature*>(Symbol(name));
  }
  // Throws unless `status` is success.
  static void Check(int status, const char* function, const std::string& subject);

  template <typename Signature>
  using Pointer = Signature*;
#define MXREC_DECLARE(name, ...) Pointer<__VA_ARGS__> name = nullptr;
  MXREC_ACL_FUNCTIONS(MXREC_DECLARE)
#undef MXREC_DECLARE

 private:
  explicit Acl(const std::vector<std::string>& libraries);
  void* Symbol(const char* name) const;

  std::vector<void*> libraries_;
  std::string failures_;  // Of the libraries that did not load.
};

}  // namespace mxrec::channels
