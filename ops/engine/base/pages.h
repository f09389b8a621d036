#pragma once

#include <cstddef>
#include <cstdint>
#include <utility>

namespace mxrec {

constexpr size_t kHugePageBytes = size_t{2} << 20;

constexpr uint64_t RoundUp(uint64_t value, uint64_t unit) {
  return (value + unit - 1) / unit * unit;
}

// Zeroed, page-aligned memory straight from the kernel, to which it returns on destruction. A page
// takes RAM only once it is touched. Blocks of 2 MiB or more ask for huge pages.
class Pages {
 public:
  Pages() = default;
  explicit Pages(size_t bytes);  // Throws std::bad_alloc.
  Pages(Pages&& other) noexcept { *this = std::move(other); }
  Pages& operator=(Pages&& other) noexcept {
    std::swap(data_, other.data_);
    std::swap(bytes_, other.bytes_);
    return *this;
  }
  ~Pages();

  template <typename T>
  T* as() const {
    return static_cast<T*>(data_);
  }
  size_t bytes() const { return bytes_; }

 private:
  void* data_ = nullptr;
  size_t bytes_ = 0;
};

// Says that each step allocates and frees a few blocks of this size with malloc. If the C library
// gave them back to the kernel in between, every page would fault again.
void ExpectHeapBlocks(size_t bytes);

// Zeroes heap memory that the caller owns. Where it can, it drops the pages in place of writing
// them, so that they come back as huge pages when they are first used.
void ZeroLazily(void* data, size_t bytes);
// The same, and then uses every page.
void ZeroNow(void* data, size_t bytes);

}  // namespace mxrec
