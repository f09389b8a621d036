#include "engine/base/pages.h"

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cstdlib>
#include <cstring>
#include <new>

#include "engine/base/parallel.h"

namespace mxrec {

Pages::Pages(size_t bytes) {
  if (bytes == 0) return;
  const size_t length = RoundUp(bytes, sysconf(_SC_PAGESIZE));
  const size_t slack = length >= kHugePageBytes ? kHugePageBytes : 0;
  void* mapped =
      mmap(nullptr, length + slack, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (mapped == MAP_FAILED) throw std::bad_alloc();
  char* start = static_cast<char*>(mapped);
  if (slack != 0) {
    const auto address = reinterpret_cast<uintptr_t>(mapped);
    const size_t head = RoundUp(address, kHugePageBytes) - address;
    if (head != 0) munmap(start, head);
    start += head;
    munmap(start + length, slack - head);
    madvise(start, length, MADV_HUGEPAGE);
  }
  data_ = start;
  bytes_ = length;
}

Pages::~Pages() {
  if (data_ != nullptr) munmap(data_, bytes_);
}

// glibc keeps twice as much free memory as the largest block that it has unmapped, if that was at
// most 32 MiB and the user has not set its thresholds. The block below is never touched.
void ExpectHeapBlocks(size_t bytes) {
  constexpr size_t kMostThatCounts = size_t{31} << 20;
  static std::atomic<size_t> shown{kHugePageBytes};
  const size_t wanted = std::min(RoundUp(4 * bytes, kHugePageBytes), kMostThatCounts);
  if (wanted <= shown) return;
  shown = wanted;
  void* volatile block = std::malloc(wanted);
  std::free(block);
}

void ZeroLazily(void* data, size_t bytes) {
  if (bytes == 0) return;
  char* start = static_cast<char*>(data);
  const auto address = reinterpret_cast<uintptr_t>(data);
  const size_t head = RoundUp(address, kHugePageBytes) - address;
  const size_t body = bytes > head ? (bytes - head) / kHugePageBytes * kHugePageBytes : 0;
  if (body == 0 || madvise(start + head, body, MADV_DONTNEED) != 0) {
    std::memset(data, 0, bytes);
    return;
  }
  madvise(start + head, body, MADV_HUGEPAGE);
  std::memset(start, 0, head);
  std::memset(start + head + body, 0, bytes - head - body);
}

void ZeroNow(void* data, size_t bytes) {
  ZeroLazily(data, bytes);
  const size_t page = sysconf(_SC_PAGESIZE);
  ParallelFor(bytes, 16 * kHugePageBytes, [&](size_t begin, size_t end) {
    for (; begin < end; begin += page) static_cast<volatile char*>(data)[begin] = 0;
  });
}

}  // namespace mxrec
