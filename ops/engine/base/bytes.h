#pragma once

#include <memory>

namespace mxrec {

// A stretch of memory. Copies and slices share it, and keep it alive.
struct Bytes {
  std::shared_ptr<char> data;
  size_t size = 0;

  // Not filled. TensorFlow takes memory that is aligned like this without a copy.
  static Bytes Allocate(size_t size);
  // Whether blocks of this size are in huge pages, and are kept for the next step.
  static bool IsPooled(size_t size);
  // Memory that lives as long as `owner`, and that nobody changes meanwhile.
  static Bytes Lent(const void* data, size_t size, const std::shared_ptr<const void>& owner) {
    return {{owner, static_cast<char*>(const_cast<void*>(data))}, size};
  }

  Bytes Slice(size_t start, size_t length) const { return {{data, data.get() + start}, length}; }
  template <typename T>
  T* as() const {
    return reinterpret_cast<T*>(data.get());
  }
};

}  // namespace mxrec
