#include "engine/base/bytes.h"

#include <cstdlib>
#include <list>
#include <mutex>
#include <new>

#include "engine/base/fork.h"
#include "engine/base/pages.h"

namespace mxrec {
namespace {

constexpr size_t kAlignment = 64;
constexpr size_t kLeastPooledBytes = size_t{1} << 20;
constexpr size_t kMostSpareBytes = size_t{64} << 20;

// Large blocks that were freed, the latest first. A step frees and allocates blocks whose sizes
// vary a little. malloc would now and then return them to the kernel, and each of their pages would
// fault.
class SpareBlocks {
 public:
  Pages Take(size_t size) {
    const size_t rounded = RoundUp(size, kHugePageBytes);
    {
      std::lock_guard<std::mutex> lock(mutex_);
      for (auto block = blocks_.begin(); block != blocks_.end(); ++block) {
        if (block->bytes() < rounded || block->bytes() > 2 * rounded) continue;
        Pages taken = std::move(*block);
        blocks_.erase(block);
        bytes_ -= taken.bytes();
        return taken;
      }
    }
    return Pages(rounded);
  }

  // `block` has one element, so that freeing memory allocates none.
  void Keep(std::list<Pages>& block) {
    std::lock_guard<std::mutex> lock(mutex_);
    bytes_ += block.front().bytes();
    blocks_.splice(blocks_.begin(), block);
    for (; bytes_ > kMostSpareBytes; blocks_.pop_back()) bytes_ -= blocks_.back().bytes();
  }

 private:
  std::mutex mutex_;
  std::list<Pages> blocks_;
  size_t bytes_ = 0;
};

struct Borrowed {
  std::list<Pages> block;
  ~Borrowed() {
    if (!block.empty()) OnePerProcess<SpareBlocks>().Keep(block);
  }
};

}  // namespace

bool Bytes::IsPooled(size_t size) {
  return size >= kLeastPooledBytes && size <= kMostSpareBytes / 4;
}

Bytes Bytes::Allocate(size_t size) {
  if (IsPooled(size)) {
    const auto borrowed = std::make_shared<Borrowed>();
    borrowed->block.push_back(OnePerProcess<SpareBlocks>().Take(size));
    return Lent(borrowed->block.front().as<char>(), size, borrowed);
  }
  void* memory = std::aligned_alloc(kAlignment, (size / kAlignment + 1) * kAlignment);
  if (memory == nullptr) throw std::bad_alloc();
  return {{static_cast<char*>(memory), std::free}, size};
}

}  // namespace mxrec
